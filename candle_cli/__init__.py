"""Ambient lighting normalization with CANDLE. `__all__` is the public API; the rest is internal."""

from candle_cli.api import load
from candle_cli.errors import CandleError
from candle_cli.version import __version__

__all__ = ["CandleError", "__version__", "load"]
