"""Tiled mode: the network sees every pixel of the full-size image.

On its own, each tile would choose a different white balance. So all tiles share the context of the
downscaled image. Given a colour map, they also take their low frequencies from its result.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import DTypeLike
from torch import Tensor

from candle_cli.imaging.arrays import Image, size_of
from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tensors import to_tensor
from candle_cli.imaging.tiling import OnTile, Region, blend_weights, spread, strips
from candle_cli.inference.guided import ColorMap, write_pixels
from candle_cli.inference.restorer import Restorer

_MIN_CELL = 8


@dataclass(frozen=True)
class Tiling:
    tile: int
    overlap: int
    batch: int = 1


def restore_tiled(
    image: Image,
    restorer: Restorer,
    context: Any,
    color_map: ColorMap | None,
    tiling: Tiling,
    device: torch.device,
    dtype: DTypeLike,
    on_tile: OnTile,
) -> Image:
    """Restore one row of tiles at a time, so that memory use does not grow with the height."""
    width, height = size = size_of(image)
    columns, rows = (spread(length, tiling.tile, tiling.overlap) for length in size)
    across, down = (
        [torch.from_numpy(weights).to(device) for weights in blend_weights(spans)]
        for spans in (columns, rows)
    )
    result = np.empty(image.shape, dtype)
    band = torch.zeros(1, 3, rows[0].stop, width, device=device)
    for row, (span, next_top) in enumerate(
        zip(rows, [*(r.start for r in rows[1:]), height], strict=True)
    ):
        pixels = to_tensor(image[span], device)
        for group in strips(len(columns), tiling.batch):
            regions = [Region(span, column) for column in columns[group]]
            tiles = torch.cat([pixels[..., region.columns] for region in regions])
            windows = tiles.new_tensor([region.window(size) for region in regions])
            restored = restorer.restore(tiles, windows, context)
            if color_map:
                restored = _match_colors(restored, tiles, regions, size, color_map)
            for tile, region, weights in zip(restored, regions, across[group], strict=True):
                band[..., region.columns] += tile * (down[row][:, None] * weights)
            on_tile(row * len(columns) + group.stop, len(rows) * len(columns))
        finished = next_top - span.start
        write_pixels(band[:, :, :finished], result[span.start : next_top])
        band = F.pad(band[:, :, finished:], (0, 0, 0, finished))
    return result


def _match_colors(
    restored: Tensor, tiles: Tensor, regions: list[Region], size: Size, color_map: ColorMap
) -> Tensor:
    """Give restored tiles the colours of the guided result, and leave them their own detail."""
    guided = torch.cat(
        [
            color_map.apply(tile[None], region, size)
            for tile, region in zip(tiles, regions, strict=True)
        ]
    )
    height, width = tiles.shape[2:]
    cell = max(_MIN_CELL, size[0] / color_map.coefficients.shape[-1])
    cells = (max(1, round(height / cell)), max(1, round(width / cell)))
    before, after = (
        F.interpolate(x, cells, mode="bilinear", antialias=True)
        for x in (restored, guided.clamp(0, 1))
    )
    return ColorMap.fit(before, after).apply(
        restored, Region(slice(0, height), slice(0, width)), (width, height)
    )
