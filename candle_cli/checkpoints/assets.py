"""The files that a user names for a model: its checkpoint, and the assets that go with it.

This module does not import torch, so a command can check these names before it starts any work.
"""

from pathlib import Path

from candle_cli.doubts import refuse
from candle_cli.encoders.hub import download_address, is_hub_address
from candle_cli.errors import CandleError
from candle_cli.runtime.settings import Settings, flag

DEFAULT_MODEL = "candle-small"

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the weights inside the package; a clone keeps them beside it.
FOLDER = _PACKAGE / "weights" if (_PACKAGE / "weights").is_dir() else _PACKAGE.parent / "weights"


class Assets(Settings):
    """What a model may need besides its checkpoint. No code but that in `code` is ever run."""

    encoder_weights: Path | None = flag(
        None, "Local weights for the model's encoder, instead of a download.", metavar="FILE|DIR"
    )
    depth_model: str | None = flag(None, "Another depth model, for DenseSR.", metavar="NAME|DIR")
    code: tuple[str, ...] = flag((), "Your code's file, folder or module.", metavar="FILE.py|DIR")


NO_ASSETS = Assets()


def bundled_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.safetensors"))}


def is_model_name(name: str) -> bool:
    """Whether it names weights without being a path: a bundled model, or a file on the hub."""
    return name in bundled_models() or is_hub_address(name)


def find_checkpoint(name: str | Path | None) -> Path:
    """The file for a `--weights` value: a model's name, a file or a run's folder, or None."""
    if name and is_hub_address(name):
        return download_address(name)
    path = bundled_models().get(str(name or DEFAULT_MODEL), Path(name or DEFAULT_MODEL))
    if path.is_dir():
        return _best_of_run(path)
    if not path.is_file():
        raise CandleError(
            f"no weights at {path}; the bundled ones are {', '.join(bundled_models())}"
        )
    return path


def _best_of_run(folder: Path) -> Path:
    from candle_cli.storage.records import FolderRecord  # It is not needed for `--help`.

    best, record = folder / "best.safetensors", FolderRecord.read_in(folder)
    if not best.is_file():
        raise CandleError(f"{folder} has no {best.name}; name a checkpoint, or a run's folder")
    if record and not record.finished:
        refuse(
            "unfinished",
            f"the run in {folder} is unfinished; finish it with --resume or, to use its best "
            f"weights so far, name {best}",
        )
    return best
