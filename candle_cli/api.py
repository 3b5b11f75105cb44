"""`candle_cli.load`."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from candle_cli.errors import CandleError
from candle_cli.runtime.progress import Progress

if TYPE_CHECKING:
    from torch import nn

    from candle_cli.inference.pipeline import LoadedModel

PathLike: TypeAlias = str | os.PathLike[str]


class _Warnings(Progress):
    def notice(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


def load(
    weights: "PathLike | nn.Module | None" = None,
    *,
    device: str = "auto",
    mode: str = "auto",
    tile: int | None = None,
    overlap: int | None = None,
    tta: str = "none",
    precision: str = "auto",
    working_size: tuple[int, int] | str | None = None,
    encoder: str | None = None,
    encoder_weights: PathLike | None = None,
    depth_model: PathLike | None = None,
    code: PathLike | Sequence[PathLike] = (),
) -> "LoadedModel":
    """Load a checkpoint, a bundled name, an `nn.Module` or, by default, the bundled model.

    Returns a function from an RGB array, a path or a batch of tensors to its restored version. The
    options are those of `candle infer`; `encoder` names the encoder of a module that takes tokens.
    A module is not copied, and stays on its device unless `device` names one. Mistakes raise
    `CandleError`.
    """
    # Imported here, so that importing the package does not import torch.
    from torch import nn

    from candle_cli.inference.loading import Weights, module_pipeline
    from candle_cli.inference.pipeline import LoadedModel
    from candle_cli.inference.settings import InferenceSettings
    from candle_cli.models.config import ModelConfig
    from candle_cli.runtime.devices import choose_device

    options = {"mode": mode, "tile": tile, "overlap": overlap, "tta": tta, "precision": precision}
    settings = InferenceSettings.parse(options | {"working_size": working_size}, "load")
    encoder_file = Path(encoder_weights) if encoder_weights else None
    depth_name = os.fspath(depth_model) if depth_model else None

    if isinstance(weights, nn.Module):
        parts = {
            "encoder": {"file": encoder_file} | ({"name": encoder} if encoder else {}),
            "depth": {"model": depth_name} if depth_name else {},
        }
        own = next(weights.parameters(), None) if device == "auto" else None
        place = choose_device(str(device)) if own is None else own.device
        config = ModelConfig.parse(parts, "load")
        return LoadedModel(module_pipeline(weights, config, settings, place))

    if not isinstance(weights, str | os.PathLike | None):
        kind = type(weights).__name__
        raise CandleError(f"load takes a file, a bundled name or an nn.Module, and got a {kind}")
    if encoder:
        raise CandleError("a checkpoint names its own encoder; encoder= is for an nn.Module")
    sources = [code] if isinstance(code, str | os.PathLike) else code
    name = os.fspath(weights) if weights else None
    opened = Weights.open(
        name, encoder_file, depth_name, [os.fspath(each) for each in sources], _Warnings()
    )
    # Normal maps can only come with each call.
    has_maps = opened.geometry == "normals"
    return LoadedModel(opened.pipeline(settings, choose_device(str(device)), has_maps=has_maps))
