"""Where `prepare` puts each copy. Its folders must pair by name, as `score` reads them."""

from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from candle_cli.data.manifest import Files
from candle_cli.data.names import is_distinguishing, plain, read_names
from candle_cli.data.pairing import pair_truths
from candle_cli.data.pairs import Pair
from candle_cli.errors import CandleError

ROLE_FOLDERS = {"input": "input", "truth": "gt", "depth": "depth", "normal": "normal"}


def name_copies(split: str, pairs: Sequence[Pair], root: Path) -> list[Files]:
    """Copies keep their names if those pair rightly. If not, they take their input's name."""

    def parts(path: Path) -> list[str]:
        below = (
            path.relative_to(root) if path.is_relative_to(root) else path.relative_to(path.anchor)
        )
        return [part for part in below.parts if part != ".."]

    def own_name(pair: Pair, role: str) -> str:
        path = getattr(pair, role)
        return "/".join([*filter(is_distinguishing, parts(path)[:-1]), path.stem])

    def inputs_name(pair: Pair, _: str) -> str:
        return own_name(pair, "input")

    def whole_path(pair: Pair, _: str) -> str:
        return "-".join([*parts(pair.input)[:-1], pair.input.stem])

    for naming in (own_name, inputs_name, whole_path):
        copies = [_files(split, pair, naming) for pair in pairs]
        clash = _clash(pairs, copies)
        if not clash and (naming is whole_path or _pair_rightly(copies)):
            return copies
    raise CandleError(f"{clash} would have one copy, since their names are alike; rename one")


def _files(split: str, pair: Pair, naming: Callable[[Pair, str], str]) -> Files:
    # BMP is not compressed: ten times faster to read than PNG, and any viewer opens it.
    suffixes = {"input": "bmp", "truth": "bmp"}
    return Files(
        **{
            role: f"{split}/{folder}/{naming(pair, role)}.{suffixes.get(role, 'npy')}"
            for role, folder in ROLE_FOLDERS.items()
            if getattr(pair, role)
        }
    )


def _clash(pairs: Sequence[Pair], copies: Sequence[Files]) -> str | None:
    sources: dict[str, Path] = {}
    for pair, files in zip(pairs, copies, strict=True):
        for role in ROLE_FOLDERS:
            source = getattr(pair, role)
            if (
                source
                and (other := sources.setdefault(plain(getattr(files, role)), source)) != source
            ):
                return f"{other} and {source}"
    return None


def _pair_rightly(copies: Sequence[Files]) -> bool:
    """Whether the folders of inputs and of truths, each read alone, give these pairs."""
    inputs, gts = (
        [PurePosixPath(getattr(files, role).split("/", 2)[2]) for files in copies]
        for role in ("input", "truth")
    )
    distinct = list(dict.fromkeys(gts))
    try:
        found = pair_truths(read_names(inputs), read_names(distinct))
    except CandleError:
        return False
    return [None if index is None else distinct[index] for index in found] == gts
