"""Guided mode: the network sees a downscaled image, and its change is applied at full size.

Around each pixel of the downscaled image, the change is fitted as an affine map of colour (a guided
filter). Where the edge of a shadow crosses that neighbourhood, the map tells the two sides apart by
their colours. So the edge stays as sharp as it is in the full-size image.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import ceil, floor

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import DTypeLike
from torch import Tensor

from candle_cli.imaging.arrays import Image, full_scale, size_of
from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tensors import to_tensor
from candle_cli.imaging.tiling import Region, strips
from candle_cli.models.candle.heads import BLACK_LEVEL

RIDGE = 0.015**2
"""The ridge penalty. Below this colour variance the map becomes a gain, which keeps detail."""
_STRIP_PIXELS = 6_000_000
_DEPTHS = {"uint8": cv2.CV_8U, "uint16": cv2.CV_16U, "float32": cv2.CV_32F}


def _local_mean(maps: Tensor) -> Tensor:
    flat = maps.flatten(1, -3)
    return F.avg_pool2d(flat, 3, 1, 1, count_include_pad=False).view(maps.shape)


def _apply_matrices(matrices: Tensor, colors: Tensor) -> Tensor:
    return (matrices * colors[:, None]).sum(2)


@dataclass(frozen=True)
class ColorMap:
    coefficients: Tensor
    """N×3×4×h×w: for each output channel, three weights and an offset."""

    @classmethod
    def fit(cls, before: Tensor, after: Tensor) -> "ColorMap":
        """Fit the map that turns `before` into `after`. Both are N×3×h×w images."""
        mean_before, mean_after = _local_mean(before), _local_mean(after)
        covariance = (
            _local_mean(before[:, :, None] * before[:, None])
            - mean_before[:, :, None] * mean_before[:, None]
        )
        cross_covariance = (
            _local_mean(after[:, :, None] * before[:, None])
            - mean_after[:, :, None] * mean_before[:, None]
        )
        identity = torch.eye(3, device=before.device)[..., None, None]
        gain = identity * ((mean_after + BLACK_LEVEL) / (mean_before + BLACK_LEVEL))[:, None]
        # Ridge regression towards the gain, not towards zero, which would blur.
        inverse = _invert(covariance + RIDGE * identity)
        weights = ((cross_covariance + RIDGE * gain)[:, :, :, None] * inverse[:, None]).sum(2)
        weights = _local_mean(weights)
        offset = after - _apply_matrices(weights, before)
        return cls(torch.cat([weights, offset[:, :, None]], 2))

    def apply_with_gradients(self, images: Tensor) -> Tensor:
        """Map whole N×3×H×W images. `apply` gives the same in less memory, but works in place."""
        maps = F.interpolate(self.coefficients.flatten(1, 2), images.shape[2:], mode="bilinear")
        weights, offset = maps.unflatten(1, (3, 4)).split(3, 2)
        return _apply_matrices(weights, images) + offset[:, :, 0]

    def apply(self, pixels: Tensor, region: Region, size: Size) -> Tensor:
        """Map N×3×H×W `pixels`, which are the `region` of an image of `size`."""
        height = self.coefficients.shape[-2]
        down = _positions(region.rows, size[1], height)
        # Bilinear upsampling, one axis at a time, of only the rows that `region` needs.
        near = torch.arange(int(down[0]), min(int(down[-1]) + 2, height))
        rows = self.coefficients[..., int(near[0]) : int(near[-1]) + 1, :]
        wide = F.interpolate(rows.flatten(1, 3), size[0], mode="linear")
        wide = wide[..., region.columns].unflatten(1, rows.shape[1:4])
        maps = (1 - (down[:, None] - near).abs()).clamp(min=0).to(pixels.device) @ wide

        planes, result = pixels.contiguous(), maps[:, :, 3]
        for channel in range(3):
            result.addcmul_(maps[:, :, channel], planes[:, channel, None])
        return result


def _positions(span: slice, length: int, cells: int) -> Tensor:
    """Where the pixels of `span` lie on an axis of `cells` cells."""
    return ((torch.arange(span.start, span.stop) + 0.5) * (cells / length) - 0.5).clamp(
        0, cells - 1
    )


def _invert(matrices: Tensor) -> Tensor:
    """Invert symmetric N×3×3×h×w matrices by cofactors. A batched solver is far slower."""
    a, b, c = matrices.unbind(1)
    cofactors = torch.stack([torch.cross(*pair, dim=1) for pair in ((b, c), (c, a), (a, b))], 1)
    return cofactors / (a * cofactors[:, 0]).sum(1)[:, None, None]


def write_pixels(pixels: Tensor, out: Image) -> None:
    """Round 1×3×H×W `pixels` on their device, and copy them into `out`. This modifies `pixels`."""
    white = full_scale(out.dtype)
    pixels = pixels[0].clamp_(0, 1)
    if white > 1:
        pixels = pixels.mul_(white).round_()
    target = torch.from_numpy(out)
    if not pixels.is_cpu and out.dtype == np.uint8:
        pixels = pixels.permute(1, 2, 0).to(torch.uint8, memory_format=torch.contiguous_format)
        target.copy_(pixels)  # uint8 is a quarter of the bytes to copy from the GPU.
    else:
        for channel, plane in enumerate(pixels.cpu()):
            target[..., channel] = plane


def apply_to_image(image: Image, color_map: ColorMap, dtype: DTypeLike) -> Image:
    """Map a whole image on the device of `color_map`, in little more memory than the result."""
    apply = _apply_in_rows if color_map.coefficients.is_cpu else _apply_in_strips
    apply(image, color_map, result := np.empty(image.shape, dtype))
    return result


def _apply_in_strips(image: Image, color_map: ColorMap, out: Image) -> None:
    width, height = size = size_of(image)
    for rows in strips(height, max(1, _STRIP_PIXELS // width)):
        pixels = to_tensor(image[rows], color_map.coefficients.device)
        write_pixels(color_map.apply(pixels, Region(rows, slice(0, width)), size), out[rows])


def _apply_in_rows(image: Image, color_map: ColorMap, out: Image) -> None:
    """Faster than strips on a CPU, because the twelve maps of one row stay in the cache."""
    width, height = size_of(image)
    # h×4×3×w, in the units of the two images.
    coefficients = color_map.coefficients[0].permute(2, 1, 0, 3).numpy() * full_scale(out.dtype)
    coefficients[:, :3] /= full_scale(image.dtype)
    depth = _DEPTHS[out.dtype.name]

    @lru_cache(2)
    def widened(row: int) -> Image:
        return cv2.resize(coefficients[row].reshape(12, -1), (width, 12))

    for y, position in enumerate(_positions(slice(0, height), height, len(coefficients)).tolist()):
        above, below, share = widened(floor(position)), widened(ceil(position)), position % 1
        terms = cv2.addWeighted(above, 1 - share, below, share, 0).reshape(4, 3, width)
        terms[:3] *= image[y].T.astype(np.float32, order="C")[:, None]
        # OpenCV rounds and clips a sum that it stores as integers.
        planes = cv2.add(terms[0] + terms[1], terms[2] + terms[3], dtype=depth)
        out[y] = cv2.merge(list(planes[:, None]))
    if out.dtype.kind == "f":
        out.clip(0, 1, out=out)
