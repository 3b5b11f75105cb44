"""PSNR, SSIM and colour error in torch, for the training loss and for validation on a GPU.

The values are those of `fidelity.py` under the challenge's protocol.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from candle_cli.metrics.fidelity import LIT_LEVEL
from candle_cli.metrics.lookup import ColourError, Psnr, Ssim
from candle_cli.metrics.metric import Metric

_GAUSSIAN = [math.exp(-(offset**2) / (2 * 1.5**2)) for offset in range(-5, 6)]
_TAPS = [value / sum(_GAUSSIAN) for value in _GAUSSIAN]


def tensor_ssim(a: Tensor, b: Tensor) -> Tensor:
    """The mean SSIM of two …×H×W tensors from 0 to 1, as a differentiable scalar.

    The window is an 11×11 Gaussian, and there is no padding.
    """
    mean_a, mean_b, squares, product = map(_GaussianBlur.apply, (a, b, a * a + b * b, a * b))
    means, mean_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    luminance = (2 * means + 0.01**2) / (mean_squares + 0.01**2)
    return (
        luminance * (2 * (product - means) + 0.03**2) / (squares - mean_squares + 0.03**2)
    ).mean()


class _GaussianBlur(torch.autograd.Function):
    """SSIM's window, as a weighted sum of shifted copies of the image.

    A GPU may run a convolution or a matrix product in TF32, whose rounding error is as large as
    SSIM's constant C2 and ruins the gradient. Elementwise sums always keep full precision.
    """

    @staticmethod
    def forward(ctx: Any, planes: Tensor) -> Tensor:
        for axis in (-2, -1):
            first, *others = planes.unfold(axis, len(_TAPS), 1).unbind(-1)
            planes = first * _TAPS[0]
            for shifted, tap in zip(others, _TAPS[1:], strict=True):
                planes.add_(shifted, alpha=tap)
        return planes

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        # The window is symmetric, so the gradient is the same blur with full padding.
        return _GaussianBlur.apply(F.pad(gradient, [len(_TAPS) - 1] * 4))


def _as_float64(image: Tensor) -> Tensor:
    """From 0 to 1. TF32 and autocast do not affect float64. MPS lacks it, so the CPU is used."""
    return (image.cpu() if image.is_mps else image).double() / 255


def _uint8_psnr(result: Tensor, gt: Tensor) -> Tensor:
    return -10 * (_as_float64(result) - _as_float64(gt)).square().mean().log10()


def _uint8_ssim(result: Tensor, gt: Tensor) -> Tensor:
    return tensor_ssim(_as_float64(result), _as_float64(gt))


def _uint8_colour_error(result: Tensor, gt: Tensor) -> Tensor:
    def directions(image: Tensor) -> Tensor:
        linear = torch.where(image <= 0.04045, image / 12.92, ((image + 0.055) / 1.055) ** 2.4)
        return F.normalize(linear, dim=0)

    a, b = _as_float64(result), _as_float64(gt)
    angles = (directions(a) * directions(b)).sum(0).clamp(-1, 1).arccos().rad2deg()
    is_lit = b.amax(0) > LIT_LEVEL + 1e-9
    return (angles * is_lit).sum() / is_lit.sum()


ON_DEVICE: dict[type[Metric], Callable[[Tensor, Tensor], Tensor]] = {
    Psnr: _uint8_psnr,
    Ssim: _uint8_ssim,
    ColourError: _uint8_colour_error,
}
"""For each metric that has one, a function of a result and its ground truth as 3×H×W uint8."""
