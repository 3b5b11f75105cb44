"""Shadow masks: finding and reading them, and scoring the two regions that they mark."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from candle_cli.data.results import match_versions
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.color import brightest_channel
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.imaging.sizes import format_size
from candle_cli.metrics.metric import Metric
from candle_cli.metrics.protocols import Protocol
from candle_cli.runtime.progress import Progress

REGIONS = ("shadow", "non-shadow")


def find_masks(
    folder: Path,
    images: Sequence[ImageFile],
    gts: Sequence[ImageFile],
    protocol: Protocol,
    progress: Progress,
) -> list[ImageFile]:
    """Each image's mask. It must have the ground truth's size, or the size that is resized to."""
    masks = match_versions(images, list_images(folder), folder, partial=True, progress=progress)
    wrong = []
    for mask, gt in zip(masks, gts, strict=True):
        size, expected = mask.header().size, gt.header().size
        if size not in (expected, protocol.size):
            wrong.append(
                f"{mask.path} is {format_size(size)} but {gt.path} is {format_size(expected)}"
            )
    if wrong:
        raise CandleError(f"wrong size of {counted(len(wrong), 'mask')}: {name_some(wrong, 3)}")
    return masks


def read_mask(file: ImageFile) -> Image:
    """An H×W array that is True in the shadow.

    The threshold is half of the mask's highest value. That suits masks of 0 and 1, of 0 and 255
    and of any one colour on black, and it ignores JPEG's artefacts.
    """
    levels = brightest_channel(file.read())
    return levels > levels.max() // 2


class RegionMetric(Metric):
    """Another metric, restricted to one region as papers on shadow removal do it."""

    def __init__(self, whole: Metric, region: str) -> None:
        self.whole, self.region = whole, region
        self.name, self.title = f"{region}/{whole.name}", f"{region.capitalize()} {whole.title}"
        self.digits, self.higher_is_better = whole.digits, whole.higher_is_better
        self.min_side = whole.min_side
        self.undefined_when = f"no mask has {region} pixels to score; shadow is white on black"

    def measure(self, result: Image, gt: Image) -> Any:
        return self.whole.measure(result, gt)

    def in_mask(self, result: Image, gt: Image, mask: Image) -> Any:
        """The value of one pair, or NaN if its mask has no pixel of this region."""
        inside = mask if self.region == "shadow" else ~mask
        if not inside.any():
            return math.nan
        if self.whole.masking == "select":
            return self(result[inside][:, None], gt[inside][:, None])
        return self(result * inside[..., None], gt * inside[..., None])

    def summarise(self, values: Sequence[float]) -> float:
        """Images without this region are left out."""
        return super().summarise([value for value in values if not math.isnan(value)])


def region_metrics(metrics: Iterable[Metric]) -> dict[str, Metric]:
    """A metric for each region and each of `metrics` that can be restricted to one."""
    maskable = [metric for metric in metrics if metric.masking]
    if not maskable:
        raise CandleError("--masks needs one of the metrics psnr, ssim, colour and lab-mae")
    found = (RegionMetric(metric, region) for region in REGIONS for metric in maskable)
    return {metric.name: metric for metric in found}
