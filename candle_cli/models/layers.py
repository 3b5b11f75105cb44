"""Small layers and mixed-precision helpers that several networks use."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def _device_type(tensor: Tensor) -> str:
    """The meta device, on which memory is estimated, has no autocast and uses the CPU's."""
    return "cpu" if tensor.is_meta else tensor.device.type


def autocast_dtype(features: Tensor) -> torch.dtype:
    """The dtype in which a matrix product with `features` will be computed."""
    kind = _device_type(features)
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else features.dtype


def without_autocast(features: Tensor) -> torch.autocast:
    return torch.autocast(_device_type(features), enabled=False)


def cast_together(dtype: torch.dtype, *weights: Tensor) -> list[Tensor]:
    """Cast all the weights in one GPU kernel. Autocast would launch one kernel for each."""
    if all(weight.dtype == dtype for weight in weights):
        return list(weights)
    flat = torch.cat([weight.flatten() for weight in weights]).to(dtype)
    parts = flat.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]


Result = TypeVar("Result")


def checkpointed(function: Callable[..., Result], *inputs: Any) -> Result:
    """Call `function` with activation checkpointing: the backward pass runs it a second time.

    The second run stops once it has the saved tensors, so a final matrix product is not repeated.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False)


class CheckpointedBlock(nn.Module):
    """A block with optional activation checkpointing. Subclasses define `compute`."""

    grad_checkpointing = False

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        self.grad_checkpointing = enable

    def compute(self, *inputs: Any, **options: Any) -> Tensor:
        raise NotImplementedError

    def forward(self, *inputs: Any) -> Tensor:
        if self.grad_checkpointing:
            return checkpointed(self.compute, *inputs)
        return self.compute(*inputs)


class Pointwise(nn.Linear):
    """A 1×1 convolution. On channels-last tensors it is one matrix product, which is faster."""

    def __init__(self, inputs: int, outputs: int, *, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, features: Tensor) -> Tensor:
        return pointwise(features, self.weight, self.bias)


def pointwise(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(features.permute(0, 2, 3, 1), weight, bias).permute(0, 3, 1, 2)


def depthwise(features: Tensor, weight: Tensor) -> Tensor:
    return F.conv2d(features, weight, padding=1, groups=len(weight))


def conv3x3(inputs: int, outputs: int, *, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1, bias=bias)


def depthwise3x3(channels: int, *, bias: bool = False) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=bias)


def zeroed(layer: nn.Module) -> nn.Module:
    """Set the layer's weights to zero, so that a residual block starts as the identity."""
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def as_rows(features: Tensor) -> Tensor:
    """Reshape B×C×H×W to B×HW×C. This copies nothing if the layout is channels-last."""
    return features.permute(0, 2, 3, 1).flatten(1, 2)


def as_map(rows: Tensor, height: int) -> Tensor:
    """The inverse of `as_rows`."""
    return rows.unflatten(1, (height, -1)).permute(0, 3, 1, 2)


class ChannelNorm(nn.LayerNorm):
    """LayerNorm of each pixel, over its channels."""

    def forward(self, features: Tensor) -> Tensor:
        pixels = features.permute(0, 2, 3, 1)
        weight, bias = cast_together(features.dtype, self.weight, self.bias)
        # The kernel sums in fp32 anyway. Autocast would also keep an fp32 copy of the features.
        with without_autocast(features):
            normed = F.layer_norm(pixels, self.normalized_shape, weight, bias, self.eps)
        return normed.permute(0, 3, 1, 2)


class Downsample(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(conv3x3(inputs, outputs // 4), nn.PixelUnshuffle(2))


class Upsample(nn.Sequential):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(conv3x3(inputs, outputs * 4), nn.PixelShuffle(2))
