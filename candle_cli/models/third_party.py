"""Other people's restoration networks, through spandrel."""

import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from functools import cache
from typing import Any, ClassVar, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.errors import CandleError, first_line
from candle_cli.runtime.settings import Settings

# One telling key of each restorer in spandrel's extra package, to name it when that is absent.
_EXTRA_ARCHITECTURES = {
    "Restormer": "encoder_level1.0.attn.qkv_dwconv.weight",
    "MPRNet": "stage1_encoder.encoder_level1.0.CA.conv_du.0.weight",
    "MIRNet2": "body.0.body.0.dau_top.gcnet.conv_mask.weight",
}


class SpandrelConfig(Settings):
    """spandrel reads the sizes from the weights, so the network can only start from some."""

    kind: Literal["spandrel"] = "spandrel"
    architecture: str = ""

    dino: ClassVar[bool] = False
    geometry: ClassVar[str] = "none"

    def build(self, token_width: int, weights: Mapping[str, Tensor] | None) -> nn.Module:
        if not weights:
            raise CandleError("a spandrel network starts from its weights; name them with --init")
        inner = {key.removeprefix("network."): value for key, value in weights.items()}
        return SpandrelNetwork(load_descriptor(inner))


@contextmanager
def _quietly() -> Iterator[None]:
    """spandrel's networks print, and warn of old torch calls that the user cannot change."""
    with redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        yield


@cache
@_quietly()
def _spandrel() -> Any:
    try:
        import spandrel
    except ImportError as error:
        raise CandleError(
            "a network other than candle's own or DenseSR needs spandrel; "
            'pip install ".[third-party]"'
        ) from error
    # Never a dependency, because of its licences. It is used when the user has installed it.
    with suppress(ImportError):
        import spandrel_extra_arches

        spandrel_extra_arches.install(ignore_duplicates=True)
    return spandrel


def detect(weights: Mapping[str, Tensor]) -> str | None:
    """The name of the architecture that has these keys."""
    for support in _spandrel().MAIN_REGISTRY.architectures("detection"):
        if support.detect(weights):
            return str(support.architecture.id)
    return next((name for name, key in _EXTRA_ARCHITECTURES.items() if key in weights), None)


def load_descriptor(weights: Mapping[str, Tensor]) -> Any:
    """spandrel's `ImageModelDescriptor` of a network from RGB to RGB, with `weights` loaded."""
    spandrel, name = _spandrel(), detect(weights)
    if name is None:
        raise CandleError("spandrel knows no network with these weights")
    if name not in spandrel.MAIN_REGISTRY:
        raise CandleError(
            f"{name} needs pip install spandrel-extra-arches. candle does not install that "
            "package, because its networks have non-commercial or copyleft licences"
        )
    try:
        with _quietly():
            descriptor = spandrel.MAIN_REGISTRY[name].architecture.load(dict(weights))
    except Exception as error:  # Each architecture fails in its own way.
        detail = " ".join(str(error).split()[:30]) or first_line(error)
        raise CandleError(f"the weights look like {name}'s, but do not fit it: {detail}") from error
    shape = (descriptor.scale, descriptor.input_channels, descriptor.output_channels)
    if not isinstance(descriptor, spandrel.ImageModelDescriptor) or shape != (1, 3, 3):
        raise CandleError(
            f"this {name} is not a network from RGB to RGB of the same size: it has a scale of "
            f"{shape[0]}, {shape[1]} channels in and {shape[2]} out"
        )
    return descriptor


class SpandrelNetwork(nn.Module):
    """Calls the network as its descriptor does, but with gradients and without a clamp."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.network = descriptor.model
        self._call, self._sizes = descriptor._call_fn, descriptor.size_requirements

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        beside, below = self._sizes.get_padding(width, height)
        right, down = min(beside, width - 1), min(below, height - 1)  # As far as a mirror reaches.
        padded = F.pad(image, (0, right, 0, down), mode="reflect")
        padded = F.pad(padded, (0, beside - right, 0, below - down), mode="replicate")
        return self._call(self.network, padded)[..., :height, :width]
