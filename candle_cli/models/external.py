"""Networks whose code is not candle's: the user's own, and those that spandrel knows."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from candle_cli.errors import CandleError, first_line
from candle_cli.models.contract import declared_needs, priors_argument
from candle_cli.models.parts import ModelPart
from candle_cli.models.procedure import Procedure
from candle_cli.models.runner import NetworkSettings, Runner
from candle_cli.runtime.building import build_as_authors
from candle_cli.runtime.user_code import quietly

FOREIGN = Procedure(precision="fp32")
"""Test scripts run in fp32, and on CUDA some operations, such as FFTs, fail in half precision."""


class OwnNetwork(ModelPart, NetworkSettings):
    """The user's network or refiner: an `nn.Module` class, or a function that returns a module."""

    output_index: int | None = None
    """Which of the returned tensors is the restored image, if several have the input's shape."""
    size_multiple: PositiveInt | None = None
    """By default, the class's own. If it has none, `try_model` finds it."""
    eval: bool = True
    """False for weights that are tested in training mode, as those of the pix2pix family are."""
    imported: bool = False
    """Whether it is another project's, and so expects to be built in that project's folder."""

    procedure: ClassVar[Procedure] = FOREIGN

    @property
    def folders(self) -> list[Path]:
        return [*self.user_code.folders, Path()] if self.imported else super().folders

    def find(self) -> Any:
        """Another project's files may need its folder and its GPU as soon as they are imported."""
        return build_as_authors(super().find, self.folders) if self.imported else super().find()

    def needs(self, factory: Any) -> dict[str, Any]:
        return declared_needs(factory)

    def build(self, token_width: int, weights: object = None) -> nn.Module:
        return self.build_module(**{"token_width": token_width} if self.dino else {})

    def runner(self, network: nn.Module) -> Runner:
        declared = super().runner(network)
        return replace(
            declared,
            is_tested_in_training_mode=not self.eval,
            mentions_cuda=self.imported
            and any(b"cuda" in text for text in self.code_files().texts.values()),
            name=self.kind,
            size_multiple=math.lcm(declared.size_multiple, self.size_multiple or 1),
            output_index=declared.output_index if self.output_index is None else self.output_index,
        )

    def misnamed_priors(self, network: nn.Module | None = None) -> str | None:
        """A remark, if `forward` gets the priors in an argument that may be meant for a mask."""
        name = priors_argument(self.find_to_call() if network is None else network)
        if name in (None, "priors") or self.reference != self.kind:
            return None
        return (
            f"{self.kind} takes a second argument, {name}, and candle passes its priors (DINO "
            "features) there. It cannot pass a mask or a second image. If the network does not "
            f"need {name}, give it a default; if it wants the priors, rename it to priors"
        )


# One characteristic key of each network in spandrel-extra-arches. With these, an error message can
# name the network when that package is not installed.
_EXTRA_ARCHITECTURES = {
    "Restormer": "encoder_level1.0.attn.qkv_dwconv.weight",
    "MPRNet": "stage1_encoder.encoder_level1.0.CA.conv_du.0.weight",
    "MIRNet2": "body.0.body.0.dau_top.gcnet.conv_mask.weight",
}


class SpandrelConfig(NetworkSettings):
    """A network from spandrel. It needs weights to start from, which give its sizes."""

    kind: Literal["spandrel"] = "spandrel"
    architecture: str = ""

    procedure: ClassVar[Procedure] = FOREIGN
    dino: ClassVar[bool] = False
    geometry: ClassVar[str] = "none"

    def build(self, token_width: int, weights: Mapping[str, Tensor] | None) -> nn.Module:
        """`weights` are those of a whole `Model`."""
        if not weights:
            raise CandleError("a spandrel network starts from its weights; name them with --init")
        prefix = "backbone.network."
        inner = {
            key.removeprefix(prefix): weights[key] for key in weights if key.startswith(prefix)
        }
        return SpandrelNetwork(load_descriptor(inner))


@cache
@quietly()
def _spandrel() -> Any:
    try:
        import spandrel
    except ImportError as error:
        raise CandleError(
            "a network other than candle's own or DenseSR needs spandrel; "
            'pip install ".[third-party]"'
        ) from error
    # This package is not a dependency because of its licences, but it is used if it is installed.
    with suppress(ImportError):
        import spandrel_extra_arches

        spandrel_extra_arches.install(ignore_duplicates=True)
    return spandrel


def detect_architecture(weights: Mapping[str, Tensor]) -> str | None:
    """The name of the architecture that has these keys."""
    for support in _spandrel().MAIN_REGISTRY.architectures("detection"):
        if support.detect(weights):
            return str(support.architecture.id)
    return next((name for name, key in _EXTRA_ARCHITECTURES.items() if key in weights), None)


def load_descriptor(weights: Mapping[str, Tensor]) -> Any:
    """spandrel's `ImageModelDescriptor` of a network from RGB to RGB, with `weights` loaded."""
    spandrel, name = _spandrel(), detect_architecture(weights)
    if name is None:
        raise CandleError("spandrel knows no network with these weights")
    if name not in spandrel.MAIN_REGISTRY:
        raise CandleError(
            f"{name} needs pip install spandrel-extra-arches. candle does not install that "
            "package, because its networks have non-commercial or copyleft licences"
        )
    try:
        with quietly():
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

    def draw_new_weights(self) -> None:
        """spandrel builds a network with its weights loaded, and `--fresh` needs random ones."""
        untrained = type(self.network)(**self.network.hyperparameters)
        self.network.load_state_dict(untrained.state_dict())

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        pad_x, pad_y = self._sizes.get_padding(width, height)
        right, down = min(pad_x, width - 1), min(pad_y, height - 1)  # The limit of reflection.
        padded = F.pad(image, (0, right, 0, down), mode="reflect")
        padded = F.pad(padded, (0, pad_x - right, 0, pad_y - down), mode="replicate")
        return self._call(self.network, padded)[..., :height, :width]
