"""Making sure that weights run with the code that they were trained with."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from candle_cli.doubts import refuse
from candle_cli.errors import CandleError, name_some
from candle_cli.runtime.code_roots import source_hash
from candle_cli.runtime.user_code import MissingCodeError


def refuse_edited_code(recorded: Mapping[str, str], present: Mapping[str, str], run: Path) -> None:
    """Compare the hashes of files. `run` is the folder that may hold a copy of the right code."""
    changed = [name for name, digest in recorded.items() if digest not in present.values()]
    if not changed or not present:  # An installed module has no hashes.
        return
    needed = set(recorded.values())
    copy = next((folder for folder in _saved_copies(run) if needed <= _hashes_in(folder)), None)
    remedy = f"Use the run's own copy: --code {copy}" if copy else "Undo the edit"
    refuse(
        "edited-code",
        f"{name_some(changed)} {'has' if len(changed) == 1 else 'have'} changed since the weights "
        f"were made, so they may now give other results. {remedy}",
    )


@contextmanager
def advising_saved_code(run: Path) -> Iterator[None]:
    """If --code is missing, name the run's own copy, since the original may have been edited."""
    try:
        yield
    except MissingCodeError as error:
        if not (copies := _saved_copies(run)):
            raise
        raise CandleError(f"{error}. The run has its own copy: --code {copies[0]}") from error


def _saved_copies(folder: Path) -> list[Path]:
    """A run's copies of the code, newest first. `folder` is the run's, or its `top`."""
    run = folder.parent if folder.name == "top" else folder
    copies = filter(Path.is_dir, (run / "code", *run.glob("code-from-step-*")))
    return sorted(copies, key=lambda copy: (len(copy.name), copy.name), reverse=True)


def _hashes_in(folder: Path) -> set[str]:
    return {source_hash(file.read_bytes()) for file in folder.rglob("*") if file.is_file()}
