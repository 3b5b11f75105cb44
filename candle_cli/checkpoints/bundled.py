"""The models that ship with the package."""

from pathlib import Path

from candle_cli.errors import CandleError

DEFAULT_MODEL = "candle-small"

_PACKAGE = Path(__file__).parent.parent
# A wheel carries the weights inside the package; a clone keeps them beside it.
FOLDER = _PACKAGE / "weights" if (_PACKAGE / "weights").is_dir() else _PACKAGE.parent / "weights"


def bundled_models() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.safetensors"))}


def find_weights(name: str | Path | None) -> Path:
    """The file that a bundled name or a path stands for."""
    path = bundled_models().get(str(name or DEFAULT_MODEL), Path(name or DEFAULT_MODEL))
    if path.is_dir():
        raise CandleError(f"{path} is a folder; name a file, such as {path / 'best.safetensors'}")
    if not path.is_file():
        raise CandleError(
            f"no weights at {path}; the bundled ones are {', '.join(bundled_models())}"
        )
    return path
