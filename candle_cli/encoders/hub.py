"""Files on the Hugging Face hub. A file that is in the hub's cache needs no network."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from candle_cli.errors import CandleError, first_line

# `Path` turns the two slashes into one.
_SCHEME = re.compile(r"hf:[/\\]+")
_ADDRESS = re.compile(r"([^/@]+/[^/@]+)(?:@([^/]+))?/(.*[^/])")
_IN_CACHE = re.compile(r"/models--([^/]+?)--([^/]+)/snapshots/([0-9a-f]{40})/(.+)")


def is_hub_address(name: str | Path) -> bool:
    return bool(_SCHEME.match(str(name)))


def download_address(address: str | Path) -> Path:
    """The file at hf://OWNER/REPO/FILE, or hf://OWNER/REPO@REVISION/FILE."""
    rest = _SCHEME.sub("", str(address), count=1).replace("\\", "/")
    if not (parts := _ADDRESS.fullmatch(rest)):
        raise CandleError(f"hf://{rest} is not of the form hf://OWNER/REPO/FILE")
    repository, revision, file = parts.groups()
    advice = f"Check the address hf://{rest}. For a private repository, run hf auth login"
    return download_file(repository, [file], advice, revision)


def hub_origin(path: Path) -> str | None:
    """The address and the commit of a file in the hub's cache. None for any other file."""
    found = _IN_CACHE.search(path.absolute().as_posix())
    return found.expand(r"hf://\1/\2/\4, commit \3") if found else None


def cached_file(repository: str, names: Sequence[str]) -> Path | None:
    """The first of the repository's files `names` that has been downloaded."""
    from huggingface_hub import try_to_load_from_cache

    cached = (try_to_load_from_cache(repository, name) for name in names)
    return next((Path(file) for file in cached if isinstance(file, str)), None)


def download_file(
    repository: str, names: Sequence[str], advice: str, revision: str | None = None
) -> Path:
    """Download the first of `names` that the repository has. `advice` ends the error message."""
    from huggingface_hub import errors, hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It logs every retry.
    for name in names:
        try:
            return Path(hf_hub_download(repository, name, revision=revision))
        except Exception as error:  # Refusals, proxies and offline mode share no exception type.
            failure = error
        if 404 not in _http_statuses(failure):
            break
    if isinstance(failure, errors.GatedRepoError):
        reason = "it is gated: ask for access there, and run hf auth login"
    elif statuses := _http_statuses(failure):
        reason = f"the server answered {statuses[0]}"
    elif isinstance(failure, errors.LocalEntryNotFoundError):
        reason = "there is no connection, or HF_HUB_OFFLINE is set"
    else:
        reason = first_line(failure)
    raise CandleError(
        f"cannot download {repository} from huggingface.co ({reason}).\n{advice}"
    ) from failure


def _http_statuses(error: BaseException) -> list[int]:
    """A mirror's plain 404 arrives as the cause of the error that a lost connection raises."""
    responses = (getattr(each, "response", None) for each in (error, error.__cause__))
    return [response.status_code for response in responses if response is not None]
