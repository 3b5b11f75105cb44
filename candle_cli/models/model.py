"""A backbone and its optional refiner: what a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.errors import CandleError
from candle_cli.models.contract import NetworkSpec, declaring, size_multiple, takes_priors
from candle_cli.models.nafnet import NafNetConfig
from candle_cli.models.priors import Priors


class Model(nn.Module):
    """Maps B×3×H×W in [0, 1] to the same shape, at any size. The result is float32, unclamped."""

    def __init__(
        self,
        network: NetworkSpec,
        refiner: NafNetConfig | None,
        token_width: int,
        weights: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__()
        backbone_weights = {
            key.removeprefix("backbone."): value
            for key, value in (weights or {}).items()
            if key.startswith("backbone.")
        }
        self.backbone = network.build(token_width, backbone_weights)
        self.refiner = refiner.build() if refiner else None
        self._takes_priors = takes_priors(self.backbone)
        self._checkpointing = False
        for part in self.children():
            if _layout(part) == torch.channels_last:
                part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor, priors: Priors, refine: bool = True) -> Tensor:
        restored = run_padded(self.backbone, image, priors if self._takes_priors else None)
        if self.refiner is not None and refine:
            # Eq. 10. The caller clamps the result, because a clamp here would stop gradients.
            restored = run_padded(self.refiner, restored, None)
        return restored

    def checkpoint_activations(self, enable: bool) -> None:
        if enable != self._checkpointing:
            for module in declaring(self, "set_grad_checkpointing"):
                module.set_grad_checkpointing(enable)
            self._checkpointing = enable

    def output_parameters(self) -> set[Tensor]:
        """The parameters of the layers that the networks declare as `output_layers`."""
        return {
            parameter
            for module in declaring(self, "output_layers")
            for layer in module.output_layers()
            for parameter in layer.parameters()
        }


def _layout(network: nn.Module) -> torch.memory_format:
    """Channels-last is faster, but breaks `view`, so a network must ask for it."""
    asks = getattr(network, "channels_last", False)
    return torch.channels_last if asks else torch.contiguous_format


def run_padded(network: nn.Module, image: Tensor, priors: Priors | None) -> Tensor:
    """Pad the bottom and right edges to the network's multiple, and keep the priors aligned."""
    height, width = image.shape[2:]
    pad_y, pad_x = (-side % size_multiple(network) for side in (height, width))
    if pad_y or pad_x:
        priors = priors and _priors_after_padding(priors, image, pad_x / width, pad_y / height)
        image = F.pad(image, (0, pad_x, 0, pad_y), mode="replicate")
    image = image.contiguous(memory_format=_layout(network))
    restored = network(image) if priors is None else network(image, priors)
    if not isinstance(restored, Tensor) or restored.shape != image.shape:
        found = tuple(restored.shape) if isinstance(restored, Tensor) else type(restored).__name__
        raise CandleError(
            f"{type(network).__name__} returned {found} for an input of {tuple(image.shape)}, and "
            "must return one tensor of that shape; declare size_multiple if it downsamples"
        )
    return restored[..., :height, :width].float()


def _priors_after_padding(priors: Priors, image: Tensor, wider: float, taller: float) -> Priors:
    whole = image.new_tensor([[0, 0, 1, 1]])
    centres, halves = (whole if priors.windows is None else priors.windows).chunk(2, 1)
    growth = halves * image.new_tensor([wider, taller])
    return replace(
        priors,
        windows=torch.cat([centres + growth, halves + growth], 1).expand(len(image), -1),
        overview=image if priors.overview is None else priors.overview,
    )
