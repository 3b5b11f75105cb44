"""The files that a user names for a model: its checkpoint, and the assets that go with it.

This module does not import torch, so a command can check these names before it starts any work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from candle_cli.errors import CandleError

DEFAULT_MODEL = "candle-small"

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the weights inside the package; a clone keeps them beside it.
FOLDER = _PACKAGE / "weights" if (_PACKAGE / "weights").is_dir() else _PACKAGE.parent / "weights"


@dataclass(frozen=True)
class Assets:
    """What a model may need besides its checkpoint. Each field is the flag of the same name."""

    encoder_weights: Path | None = None
    """A local file or folder to use for the encoder, instead of a download."""
    depth_model: str | None = None
    """A name on the Hugging Face hub, or a local folder."""
    code: Sequence[str] = ()
    """The user's files, folders and modules that may be imported. No other code is ever run."""


NO_ASSETS = Assets()


def bundled_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.safetensors"))}


def find_checkpoint(name: str | Path | None) -> Path:
    """The file for a `--weights` value: a bundled name, a path, or None for the default model."""
    path = bundled_models().get(str(name or DEFAULT_MODEL), Path(name or DEFAULT_MODEL))
    if path.is_dir():
        raise CandleError(f"{path} is a folder; name a file, such as {path / 'best.safetensors'}")
    if not path.is_file():
        raise CandleError(
            f"no weights at {path}; the bundled ones are {', '.join(bundled_models())}"
        )
    return path
