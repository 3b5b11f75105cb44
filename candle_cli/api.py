"""The Python call."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from candle_cli.imaging.images import Image


def load(
    weights: str | Path | None = None,
    *,
    device: str = "auto",
    mode: str = "auto",
    tile: int | None = None,
    overlap: int | None = None,
    tta: str = "none",
    precision: str = "auto",
    encoder_weights: str | Path | None = None,
) -> Callable[["Image"], "Image"]:
    """Load a checkpoint, a bundled name or, by default, the bundled model.

    Returns a function from an H×W×3 RGB array (uint8, uint16, or floats from 0 to 1) to one of the
    same shape and type. The options are those of `candle infer`. Mistakes raise `CandleError`.
    """
    # Imported here, so that importing the package does not import torch.
    from candle_cli.inference.loading import Weights
    from candle_cli.inference.settings import InferenceSettings
    from candle_cli.runtime.devices import choose_device

    options = {"mode": mode, "tile": tile, "overlap": overlap, "tta": tta, "precision": precision}
    settings = InferenceSettings.parse(options, "load")
    opened = Weights.open(weights, Path(encoder_weights) if encoder_weights else None)
    return opened.pipeline(settings, choose_device(device))
