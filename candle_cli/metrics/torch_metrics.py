"""PSNR, SSIM and colour error in torch, for the training loss and for validation on a GPU.

The values are those of `fidelity.py` under the challenge's protocol.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from candle_cli.metrics.fidelity import LIT_LEVEL
from candle_cli.metrics.lookup import ColourError, Psnr, Ssim
from candle_cli.metrics.metric import Metric


def tensor_ssim(a: Tensor, b: Tensor) -> Tensor:
    """The mean SSIM of two …×H×W tensors from 0 to 1, as a differentiable scalar.

    The window is an 11×11 Gaussian, and there is no padding.
    """
    blur = _blur_by_matrices if a.requires_grad else _blur_by_shifts
    mean_a, mean_b, squares, product = blur(torch.stack([a, b, a * a + b * b, a * b]))
    means, mean_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    luminance = (2 * means + 0.01**2) / (mean_squares + 0.01**2)
    return (
        luminance * (2 * (product - means) + 0.03**2) / (squares - mean_squares + 0.03**2)
    ).mean()


def _blur_by_matrices(planes: Tensor) -> Tensor:
    """For training crops. On a CPU, a depthwise convolution's backward pass is far slower."""

    def matrix(length: int) -> Tensor:
        positions = torch.arange(length, device=planes.device)
        offsets = positions - positions[5:-5, None]
        rows = (offsets.square() / (-2 * 1.5**2)).clamp(min=-20).exp() * (offsets.abs() <= 5)
        return (rows / rows.sum(1, keepdim=True)).to(planes.dtype)

    return matrix(planes.shape[-2]) @ planes @ matrix(planes.shape[-1]).T


def _blur_by_shifts(planes: Tensor) -> Tensor:
    """For whole images. Unlike a matrix product, its cost per pixel does not grow with the size."""
    offsets = torch.arange(-5, 6, dtype=planes.dtype, device=planes.device)
    taps = (offsets.square() / (-2 * 1.5**2)).softmax(0)
    for axis in (-2, -1):
        windows = planes.unfold(axis, len(taps), 1)
        planes = torch.zeros_like(windows[..., 0])
        for shifted, tap in zip(windows.unbind(-1), taps, strict=True):
            planes.addcmul_(shifted, tap)
    return planes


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
