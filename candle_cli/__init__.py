"""Ambient lighting normalization with CANDLE. `__all__` is the public API; the rest is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from candle_cli import api
from candle_cli.api import load, module, score, train
from candle_cli.errors import CandleError
from candle_cli.version import __version__

if TYPE_CHECKING:
    from candle_cli import nn
    from candle_cli.api import PairedDataset

__all__ = ["CandleError", "PairedDataset", "__version__", "load", "module", "nn", "score", "train"]


def __getattr__(name: str) -> Any:
    """`nn` and `PairedDataset` need torch, so they are imported on first use."""
    return import_module("candle_cli.nn") if name == "nn" else api.__getattr__(name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
