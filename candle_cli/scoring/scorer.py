"""Applies several metrics to a set of results under one protocol, for `score` and `evaluate`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.files import ImageFile, check_same_size, profile_note
from candle_cli.imaging.sizes import Size
from candle_cli.metrics.lookup import CHALLENGE_METRICS, MetricLike, find_metrics
from candle_cli.metrics.metric import Metric, UnavailableError
from candle_cli.metrics.protocols import NTIRE, Protocol
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.user_code import code_hashes, is_reference, split_reference
from candle_cli.scoring.masks import Mask, RegionMetric, find_masks, region_metrics
from candle_cli.scoring.named_paths import short_names
from candle_cli.storage.hashing import joined_hashes

_NETWORKS = {"lpips": "alexnet", "fid": "inception"}


@dataclass(frozen=True)
class Scores:
    """Scores by metric name. A value that could not be computed is NaN."""

    mean: dict[str, float]
    images: dict[str, list[float]]
    """One value for each image. FID has no such values, and is absent."""


class Scorer:
    """Holds the metrics, and tracks which of them cannot be computed.

    If `metrics` are named, one that cannot be computed is an error. With the default metrics
    it is left out, and `omitted` holds the reason. With a folder of `masks`, there are
    also metrics for each region, such as `shadow/psnr`.
    """

    def __init__(
        self,
        protocol: Protocol = NTIRE,
        metrics: Iterable[MetricLike] | None = None,
        weights: Path | None = None,
        device: str = "auto",
        masks: Path | None = None,
    ) -> None:
        self.protocol, self.weights, self.device, self.masks = protocol, weights, device, masks
        self._required, self._wanted = metrics is not None, list(metrics or CHALLENGE_METRICS)
        self.metrics = find_metrics(self._wanted, protocol=protocol, weights=weights, device=device)
        if masks:
            self.metrics |= region_metrics(self.metrics.values())
        self.omitted: dict[str, str] = {}
        self._skipped: set[str] = set()  # The omitted metrics that are not run on any image.

    @property
    def description(self) -> str:
        """What must be printed with the scores."""
        masks = f", masks from {short_names([self.masks])[0]}" if self.masks else ""
        return f"protocol {self.protocol.name} ({self.protocol.description}){masks}"

    @property
    def computed(self) -> list[Metric]:
        """The metrics that are not omitted."""
        return [metric for name, metric in self.metrics.items() if name not in self.omitted]

    def find_masks(
        self, images: Sequence[ImageFile], gts: Sequence[ImageFile], progress: Progress = SILENT
    ) -> list[Mask] | None:
        """The mask of each image, or None if no masks were given."""
        return find_masks(self.masks, images, gts, self.protocol, progress) if self.masks else None

    def check_headers(
        self, results: Sequence[ImageFile], gts: Sequence[ImageFile], progress: Progress = SILENT
    ) -> None:
        """Check sizes and colour profiles before any image is decoded."""
        pairs = list(zip(results, gts, strict=True))
        if not self.protocol.size:
            check_same_size(pairs, progress)
        headers = [(result.path, result.header(), gt.header()) for result, gt in pairs]
        if note := profile_note(headers):
            progress.notice(note)
        names = (result.name.as_posix() for result in results)
        self._check_sizes(
            {name: own.size for name, (_, own, _) in zip(names, headers, strict=True)}
        )

    def _check_sizes(self, sizes: Mapping[str, Size]) -> None:
        """Omit the metrics for which these images are too few or too small."""
        sides = {name: min(self.protocol.scored_size(size)) for name, size in sizes.items()}
        for name, metric in self.metrics.items():
            if len(sides) < metric.min_images:
                self._omit(name, f"it needs at least {counted(metric.min_images, 'image')}")
                self._skipped.add(name)
            elif small := [image for image, side in sides.items() if side < metric.min_side]:
                self._omit(
                    name,
                    f"it needs {metric.min_side} px a side; too small: {name_some(small, 3)}",
                )

    def load(self) -> None:
        """Load the metrics' networks, and omit the metrics whose weights are unavailable."""
        for name, metric in self.metrics.items():
            try:
                if name not in self._skipped:
                    metric.load()
            except UnavailableError as error:
                self._omit(name, str(error))
                self._skipped.add(name)

    def _omit(self, name: str, reason: str) -> None:
        if self._required and not self.metrics[name].region:
            raise CandleError(f"cannot compute {name}: {reason}. To do without, see --metrics")
        self.omitted[name] = reason

    def measure(self, result: Image, gt: Image, mask: Image | None = None) -> dict[str, Any]:
        """The values of one pair, for `summarise`. Skipped metrics are absent."""
        result, gt = self.protocol.prepare_pair(result, gt)
        mask = None if mask is None else self.protocol.prepare_mask(mask)
        values = {}
        for name, metric in self.metrics.items():
            if isinstance(metric, RegionMetric):
                assert mask is not None
                values[name] = metric.in_mask(result, gt, mask)
            elif name not in self._skipped:
                values[name] = metric(result, gt)
        return values

    def summarise(self, rows: Sequence[Mapping[str, Any]]) -> Scores:
        mean, images = {}, {}
        for name, metric in self.metrics.items():
            values = [row.get(name, math.nan) for row in rows]
            mean[name] = math.nan if name in self._skipped else metric.summarise(values)
            if metric.per_image:
                images[name] = values
            if math.isnan(mean[name]) and name not in self.omitted:
                self._omit(name, metric.undefined_when)
        return Scores(mean, images)

    def definitions(self) -> dict[str, object]:
        """All that decides each metric's values: protocol, weights and code. Call `load` first."""
        from candle_cli.metrics.perceptual import find_metric_weights  # Imports torch.

        references = [each for each in self._wanted if isinstance(each, str) and is_reference(each)]
        code, found = code_hashes(references), {}
        for name in self.metrics:
            network = (
                find_metric_weights(_NETWORKS[name], self.weights) if name in _NETWORKS else None
            )
            own = [each for each in references if name.endswith(split_reference(each)[1])]
            found[name] = [name, repr(self.protocol), joined_hashes(network), own, own and code]
        return dict(found)
