"""Applies several metrics to a set of results under one protocol, for `score` and `evaluate`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.files import ImageFile, check_same_size
from candle_cli.metrics.lookup import CHALLENGE_METRICS, MetricLike, find_metrics, split_names
from candle_cli.metrics.metric import Metric, UnavailableError
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.scoring.masks import RegionMetric, region_metrics
from candle_cli.scoring.named_paths import short_names
from candle_cli.scoring.settings import ScoringSettings


@dataclass(frozen=True)
class Scores:
    """Scores by metric name. A value that could not be computed is NaN."""

    mean: dict[str, float]
    images: dict[str, list[float]]
    """One value for each image. FID has no such values, and is absent."""


class Scorer:
    """Holds the metrics, and tracks which of them cannot be computed.

    A metric that cannot be computed is an error if the user named it, or with `needs_all`.
    Otherwise it is left out, and `omitted` holds the reason. With masks, there are also metrics
    for each region, such as `shadow/psnr`. `metrics` replaces the list in `settings`.
    """

    def __init__(
        self,
        settings: ScoringSettings,
        weights: Path | None = None,
        device: str = "auto",
        metrics: Iterable[MetricLike] | None = None,
        *,
        needs_all: bool = False,
    ) -> None:
        self.protocol, self.masks, self.device = settings.find_protocol(), settings.masks, device
        named = list(metrics or split_names(settings.metrics or ""))
        self._required = needs_all or bool(named)
        self.metrics = find_metrics(
            named or CHALLENGE_METRICS, protocol=self.protocol, weights=weights, device=device
        )
        if self.masks:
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

    def check_headers(
        self, results: Sequence[ImageFile], gts: Sequence[ImageFile], progress: Progress = SILENT
    ) -> None:
        """Check the sizes, and omit the metrics that need more or larger images."""
        pairs = list(zip(results, gts, strict=True))
        if not self.protocol.size:
            check_same_size(pairs, progress)
        sides = {each.path: min(self.protocol.scored_size(each.header().size)) for each in results}
        for name, metric in self.metrics.items():
            if len(sides) < metric.min_images:
                self._omit(name, f"it needs at least {counted(metric.min_images, 'image')}")
                self._skipped.add(name)
            elif small := [path.name for path, side in sides.items() if side < metric.min_side]:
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
