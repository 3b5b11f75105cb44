"""Shadow masks: finding and reading them, and scoring the two regions that they mark."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from candle_cli.data.matching import match_versions
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.color import brightest_channel
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.imaging.sizes import format_size
from candle_cli.metrics.metric import Metric
from candle_cli.metrics.protocols import Protocol
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress

REGIONS = ("shadow", "non-shadow")


@dataclass(frozen=True)
class Mask:
    file: ImageFile
    white: float
    """The highest level in any of the folder's masks."""

    def read(self) -> Image:
        """An H×W array that is 1 in the shadow, and 0 outside it."""
        return _levels(self.file) / (self.white or 1)


def find_masks(
    folder: Path,
    images: Sequence[ImageFile],
    gts: Sequence[ImageFile],
    protocol: Protocol,
    progress: Progress,
) -> list[Mask]:
    """Each image's mask. It must have the ground truth's size, or the size that is resized to.

    The highest value in any of the folder's masks counts as white. That suits masks of 0 and 1, of
    0 and 255, and of any one colour on black.
    """
    files = list_images(folder)
    masks = match_versions(images, files, folder, partial=True, progress=progress)
    wrong = []
    for mask, gt in zip(masks, gts, strict=True):
        size, expected = mask.header().size, gt.header().size
        if size not in (expected, protocol.size):
            wrong.append(
                f"{mask.path} is {format_size(size)} but {gt.path} is {format_size(expected)}"
            )
    if wrong:
        raise CandleError(f"wrong size of {counted(len(wrong), 'mask')}: {name_some(wrong, 3)}")
    found = progress.track("reading masks", map_ahead(_highest_level, files), len(files))
    levels = {file: level for file, level in zip(files, found, strict=True) if level is not None}
    if photos := [mask.path for mask in masks if mask not in levels]:
        raise CandleError(
            f"{folder} holds photos, and not masks: {name_some(photos, 3)}. A mask is white in the "
            "shadow, and black elsewhere"
        )
    white = max(levels.values())
    return [Mask(mask, white) for mask in masks]


def _levels(file: ImageFile) -> Image:
    """How much each pixel is painted, from 0 to 1. A transparent pixel is not."""
    photo = file.photo(holds_colours=False)
    levels = to_float(brightest_channel(photo.pixels))
    if photo.alpha is None:
        return levels
    alpha = to_float(photo.alpha)
    is_black_on_nothing = alpha.min() < 1 and not (levels * alpha).any()
    return alpha if is_black_on_nothing else levels * alpha


def _highest_level(file: ImageFile) -> float | None:
    """None for a photo. Most pixels of a mask, even a soft one, are near black or its highest."""
    levels = _levels(file)
    highest = float(levels.max())
    return highest if ((levels < 0.02) | (levels > 0.9 * highest)).mean() > 0.5 else None


class RegionMetric(Metric):
    """Another metric, restricted to one region as papers on shadow removal do it."""

    skips_nan = True  # An image may lack this region.

    def __init__(self, whole: Metric, region: str) -> None:
        self.whole, self.region, self.is_shadow = whole, region, region.startswith("shadow")
        self.name, self.title = f"{region}/{whole.name}", f"{region.capitalize()} {whole.title}"
        self.digits, self.higher_is_better = whole.digits, whole.higher_is_better
        self.min_side = whole.min_side
        self.undefined_when = f"no mask has {region} pixels to score; shadow is white on black"

    def measure(self, result: Image, gt: Image) -> Any:
        return self.whole.measure(result, gt)

    def definition(self) -> object:
        return self.whole.definition()

    def in_mask(self, result: Image, gt: Image, mask: Image) -> Any:
        """The value of one pair, or NaN if its mask has no pixel of this region."""
        inside = mask == self.is_shadow
        if not inside.any():
            return math.nan
        if self.whole.masking == "select":
            return self(result[inside][:, None], gt[inside][:, None])
        return self(result * inside[..., None], gt * inside[..., None])


class PooledRegionMetric(RegionMetric):
    """The mean over the region's pixels in all images, so a large region counts for more."""

    per_image = False

    def in_mask(self, result: Image, gt: Image, mask: Image) -> Any:
        """The sum over the region's pixels, and their number."""
        count = np.count_nonzero(mask == self.is_shadow)
        return np.array([count and count * super().in_mask(result, gt, mask), count])

    def summarise(self, values: Sequence[Any]) -> float:
        total, count = np.sum(values, 0)
        return float(total / count) if count else math.nan


def region_metrics(metrics: Iterable[Metric]) -> dict[str, Metric]:
    """A metric for each region and each of `metrics` that can be restricted to one."""
    maskable = [metric for metric in metrics if metric.masking]
    if not maskable:
        raise CandleError("--masks needs one of the metrics psnr, ssim, colour and lab-mae")
    found = [RegionMetric(metric, region) for region in REGIONS for metric in maskable]
    found += [
        PooledRegionMetric(m.whole, f"{m.region}-pooled")
        for m in found
        if m.whole.name == "lab-mae"
    ]
    return {metric.name: metric for metric in found}
