"""Eq. 9, and the extra terms that strong entries add."""

from typing import Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, model_validator
from torch import Tensor, nn

from candle_cli.runtime.schema import Settings


class LossConfig(Settings):
    """The weight of each term. The defaults are Eq. 9."""

    l1: NonNegativeFloat = 1.0
    ssim: NonNegativeFloat = 0.7
    charbonnier: NonNegativeFloat = 0.0
    colour: NonNegativeFloat = 0.0
    frequency: NonNegativeFloat = 0.0
    lpips: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _check_some(self) -> Self:
        if not any(self.document().values()):
            raise ValueError("at least one loss term needs a weight above 0")
        return self


def _gaussian_rows(length: int, like: Tensor) -> Tensor:
    """A matrix that filters with SSIM's 11-tap window, wherever the window fits."""
    offsets = (
        torch.arange(length, device=like.device)
        - torch.arange(5, length - 5, device=like.device)[:, None]
    )
    rows = (offsets.square() / (-2 * 1.5**2)).clamp(min=-20).exp() * (offsets.abs() <= 5)
    return rows / rows.sum(1, keepdim=True)


def ssim(a: Tensor, b: Tensor) -> Tensor:
    # Two matrix products: a depthwise convolution's backward pass is far slower on a CPU.
    down, across = (_gaussian_rows(side, a) for side in a.shape[2:])
    mean_a, mean_b, squares, product = down @ torch.stack([a, b, a * a + b * b, a * b]) @ across.T
    means, mean_squares = mean_a * mean_b, mean_a * mean_a + mean_b * mean_b
    luminance = (2 * means + 0.01**2) / (mean_squares + 0.01**2)
    return (
        luminance * (2 * (product - means) + 0.03**2) / (squares - mean_squares + 0.03**2)
    ).mean()


def colour_angle(restored: Tensor, truth: Tensor) -> Tensor:
    """About the mean angle between linear RGB pixels, in radians. Dark pixels count as 0."""
    a, b = (
        F.normalize((image.clamp(min=0) + 0.055) ** 2.4, eps=1e-6) for image in (restored, truth)
    )
    chord = ((a - b).square().sum(1) + 1e-6).sqrt()
    is_lit = truth.amax(1) > 40 / 255
    return ((chord * is_lit).sum((1, 2)) / (is_lit.sum((1, 2)) + 0.1 * chord[0].numel())).mean()


def total_loss(
    weights: LossConfig, restored: Tensor, truth: Tensor, lpips: nn.Module | None = None
) -> Tensor:
    """A mean over the batch, so that it can be split between devices."""
    restored, truth = restored.contiguous(), truth.contiguous()
    error = restored - truth
    loss = weights.l1 * error.abs().mean()
    if weights.ssim:
        loss = loss + weights.ssim * (1 - ssim(restored, truth))
    if weights.charbonnier:
        loss = loss + weights.charbonnier * (error.square() + 1e-6).sqrt().mean()
    if weights.colour:
        loss = loss + weights.colour * colour_angle(restored, truth)
    if weights.frequency:
        loss = loss + weights.frequency * torch.fft.rfft2(error, norm="ortho").abs().mean()
    if weights.lpips:
        assert lpips is not None, "the trainer loads LPIPS before step 1"
        loss = loss + weights.lpips * lpips(restored, truth, normalize=True).mean()
    return loss
