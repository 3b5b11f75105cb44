"""A backbone and its optional refiner: what a checkpoint holds."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.contract import (
    choose_output,
    declaring,
    priors_argument,
    size_multiple,
    tensors_in,
)
from candle_cli.models.external import OwnNetwork
from candle_cli.models.priors import Priors


class Model(nn.Module):
    """Maps B×3×H×W in [0, 1] to the same shape, at any size. The result is float32, unclamped."""

    def __init__(
        self, backbone: nn.Module, refiner: nn.Module | None = None, own: OwnNetwork | None = None
    ) -> None:
        """If the backbone is the user's own, `own` says how to call it."""
        super().__init__()
        self.backbone, self.refiner, self._own = backbone, refiner, own
        self.size_multiple = size_multiple(self.backbone)
        self._output_index = getattr(self.backbone, "output_index", None)
        self._takes_priors = bool(priors_argument(self.backbone))
        if own:
            self.size_multiple = math.lcm(self.size_multiple, own.size_multiple or 1)
            if own.output_index is not None:
                self._output_index = own.output_index
        self._checkpointing = False
        for part in self.children():
            if _layout(part) == torch.channels_last:
                part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(
        self, image: Tensor, priors: Priors, refine: bool = True, *, all_outputs: bool = False
    ) -> Any:
        """Returns the restored image. `all_outputs` adds a list of the backbone's outputs."""
        padded = _padded(image, self.size_multiple, self.backbone)
        if padded.shape != image.shape:
            priors = _priors_after_padding(priors, image, padded)
        if self._own:
            returned = self._own.call(self.backbone, padded, priors)
        else:
            returned = self.backbone(padded, *([priors] if self._takes_priors else []))
        outputs = tensors_in(returned)
        index = choose_output(type(self.backbone).__name__, outputs, padded, self._output_index)
        restored = _without_padding(outputs[index], image, padded)
        if self.refiner is not None and refine:
            # Eq. 10. The caller clamps the result, because a clamp here would stop gradients.
            restored = run_padded(self.refiner, restored)
        if not all_outputs:
            return restored
        return restored, [_without_padding(each, image, padded) for each in outputs]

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


def run_padded(network: nn.Module, image: Tensor) -> Tensor:
    """Run a network that takes only an image, at any size."""
    padded = _padded(image, size_multiple(network), network)
    return _without_padding(network(padded), image, padded)


def _padded(image: Tensor, multiple: int, network: nn.Module) -> Tensor:
    """Pad the bottom and right edges. It is always a copy, which a network may change in place."""
    pad_y, pad_x = (-side % multiple for side in image.shape[2:])
    if pad_y or pad_x:
        padded = F.pad(image, (0, pad_x, 0, pad_y), mode="replicate")
        return padded.contiguous(memory_format=_layout(network))
    return image.clone(memory_format=_layout(network))


def _without_padding(output: Tensor, image: Tensor, padded: Tensor) -> Tensor:
    """Crop a map of the padded image, at whatever scale it has. Floats become float32."""
    (height, width), (padded_height, padded_width) = image.shape[2:], padded.shape[2:]
    if output.ndim == 4 and output.shape[2] * padded_width == output.shape[3] * padded_height:
        rows, columns = (-(-side * output.shape[2] // padded_height) for side in (height, width))
        output = output[..., :rows, :columns]
    return output.float() if output.is_floating_point() else output


def _priors_after_padding(priors: Priors, image: Tensor, padded: Tensor) -> Priors:
    taller, wider = (
        (padded.shape[axis] - image.shape[axis]) / image.shape[axis] for axis in (2, 3)
    )
    whole = image.new_tensor([[0, 0, 1, 1]])
    centres, halves = (whole if priors.windows is None else priors.windows).chunk(2, 1)
    growth = halves * image.new_tensor([wider, taller])
    return replace(
        priors,
        windows=torch.cat([centres + growth, halves + growth], 1).expand(len(image), -1),
        overview=image if priors.overview is None else priors.overview,
    )
