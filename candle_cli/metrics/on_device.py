"""`fidelity.py`'s PSNR, SSIM and colour error for 3×H×W bytes that lie on a GPU."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from candle_cli.metrics.builtin import ColourError, Psnr, Ssim
from candle_cli.metrics.fidelity import LIT_LEVEL
from candle_cli.metrics.metric import Metric


def _unit_range(image: Tensor) -> Tensor:
    """In float64, which TF32 and autocast leave alone. MPS has none."""
    return (image.cpu() if image.is_mps else image).double() / 255


def psnr(result: Tensor, gt: Tensor) -> Tensor:
    return -10 * (_unit_range(result) - _unit_range(gt)).square().mean().log10()


def ssim(result: Tensor, gt: Tensor) -> Tensor:
    a, b = _unit_range(result), _unit_range(gt)
    offsets = torch.arange(-5, 6, dtype=a.dtype, device=a.device)
    taps = (offsets.square() / (-2 * 1.5**2)).softmax(0)
    local = torch.stack([a, b, a * a + b * b, a * b])
    for axis in (2, 3):
        windows = local.unfold(axis, len(taps), 1)
        local = torch.zeros_like(windows[..., 0])
        for shifted, tap in zip(windows.unbind(-1), taps, strict=True):
            local.addcmul_(shifted, tap)
    mean_a, mean_b, squares, product = local
    means, mean_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    above = (2 * means + 0.01**2) * (2 * (product - means) + 0.03**2)
    return (above / ((mean_squares + 0.01**2) * (squares - mean_squares + 0.03**2))).mean()


def colour_error(result: Tensor, gt: Tensor) -> Tensor:
    def directions(image: Tensor) -> Tensor:
        light = torch.where(image <= 0.04045, image / 12.92, ((image + 0.055) / 1.055) ** 2.4)
        return F.normalize(light, dim=0)

    a, b = _unit_range(result), _unit_range(gt)
    angles = (directions(a) * directions(b)).sum(0).clamp(-1, 1).arccos().rad2deg()
    is_lit = b.amax(0) > LIT_LEVEL + 1e-9
    return (angles * is_lit).sum() / is_lit.sum()


ON_DEVICE: dict[type[Metric], Callable[[Tensor, Tensor], Tensor]] = {
    Psnr: psnr,
    Ssim: ssim,
    ColourError: colour_error,
}
"""They follow the challenge's protocol."""
