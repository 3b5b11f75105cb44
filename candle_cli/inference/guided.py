"""Guided mode: the network sees the overview, and its change is applied to the native pixels."""

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from candle_cli.imaging.arrays import Image, full_scale, size_of
from candle_cli.imaging.tensors import to_tensor
from candle_cli.imaging.tiling import Region, strips
from candle_cli.inference.transfer import ColourMap

_CPU_STRIP_PIXELS = 100_000  # Twelve maps of this size stay in the cache.
_DEVICE_STRIP_PIXELS = 6_000_000


def store(pixels: Tensor, out: Image) -> None:
    """Round 1×3×H×W `pixels` into `out`, on their own device. They are used up."""
    white = full_scale(out.dtype)
    pixels = pixels[0].clamp_(0, 1)
    if white > 1:
        pixels = pixels.mul_(white).round_()
    target = torch.from_numpy(out)
    if not pixels.is_cpu and out.dtype == np.uint8:
        pixels = pixels.permute(1, 2, 0).to(torch.uint8, memory_format=torch.contiguous_format)
        target.copy_(pixels)  # A quarter of the bytes cross the bus.
    else:
        for channel, plane in enumerate(pixels.cpu()):
            target[..., channel] = plane


def apply_in_strips(image: Image, colour_map: ColourMap, dtype: DTypeLike) -> Image:
    device = colour_map.coefficients.device
    width, height = size = size_of(image)
    result = np.empty(image.shape, dtype)
    area = _CPU_STRIP_PIXELS if device.type == "cpu" else _DEVICE_STRIP_PIXELS
    for rows in strips(height, max(1, area // width)):
        pixels = to_tensor(image[rows], device)
        store(colour_map.apply(pixels, Region(rows, slice(0, width)), size), result[rows])
    return result
