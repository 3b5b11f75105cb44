"""Ambient lighting normalization with CANDLE. `__all__` is the public API; the rest is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from candle_cli.api import load
from candle_cli.errors import CandleError
from candle_cli.version import __version__

if TYPE_CHECKING:
    from candle_cli.scoring.score import score
    from candle_cli.training.api import train
    from candle_cli.training.dataset import PairedDataset

__all__ = ["CandleError", "PairedDataset", "__version__", "load", "score", "train"]

# Imported on first use, so that importing the package imports neither torch nor OpenCV.
_LAZY = {"PairedDataset": "training.dataset", "score": "scoring.score", "train": "training.api"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
