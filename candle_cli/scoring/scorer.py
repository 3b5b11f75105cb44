"""Scoring a set of results with several metrics, under one protocol."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from candle_cli.data.checking import describe, profile_note
from candle_cli.data.pictures import Picture
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.images import Image, Size
from candle_cli.metrics.builtin import CHALLENGE_METRICS
from candle_cli.metrics.lookup import MetricLike, find_metrics
from candle_cli.metrics.metric import UnavailableError
from candle_cli.metrics.protocols import NTIRE, Protocol
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress


@dataclass(frozen=True)
class Scores:
    """A value that could not be computed is NaN."""

    mean: dict[str, float]
    images: dict[str, list[float]]
    """For each metric that has them, a value for each image."""


class Scorer:
    """A metric that was asked for by name and cannot be computed is an error. One that came by
    default is left out, with its reason in `omitted`.
    """

    def __init__(
        self,
        protocol: Protocol = NTIRE,
        metrics: Iterable[MetricLike] | None = None,
        weights: Path | None = None,
        device: str = "auto",
    ) -> None:
        self.protocol, self._required = protocol, metrics is not None
        self.metrics = find_metrics(
            metrics or CHALLENGE_METRICS, protocol=protocol, weights=weights, device=device
        )
        self.omitted: dict[str, str] = {}
        self._skipped: set[str] = set()

    def check(
        self, pictures: Sequence[Picture], gts: Sequence[Picture], progress: Progress = SILENT
    ) -> None:
        """Find what would fail or mislead, from the headers alone."""
        headers = [
            (picture, picture.header(), gt.header())
            for picture, gt in zip(pictures, gts, strict=True)
        ]
        if note := profile_note([(picture.path, own, due) for picture, own, due in headers]):
            progress.notice(note)
        sizes = [(picture, own.size, due.size) for picture, own, due in headers]
        odd = [
            f"{picture.path} is {describe(own)}, not {describe(due)}"
            for picture, own, due in sizes
            if own != due
        ]
        if odd and not self.protocol.size:
            raise CandleError(
                f"the size differs from the truth's in {counted(len(odd), 'image')}: "
                f"{name_some(odd, 3)}. Only the protocol rln2 resizes"
            )
        self.check_sizes({picture.name.as_posix(): size for picture, size, _ in sizes})

    def check_sizes(self, sizes: Mapping[str, Size]) -> None:
        """Find the metrics for which these named images are too few or too small."""
        sides = {name: min(self.protocol.scored_size(size)) for name, size in sizes.items()}
        for name, metric in self.metrics.items():
            if len(sides) < metric.min_images:
                self._omit(name, f"it needs at least {counted(metric.min_images, 'image')}")
                self._skipped.add(name)
            elif small := [image for image, side in sides.items() if side < metric.min_side]:
                self._omit(
                    name,
                    f"it needs {metric.min_side} px a side, which is more than "
                    f"{name_some(small, 3)} has",
                )

    def load(self) -> None:
        """Fetch the metrics' networks."""
        for name, metric in self.metrics.items():
            try:
                if name not in self._skipped:
                    metric.load()
            except UnavailableError as error:
                self._omit(name, str(error))
                self._skipped.add(name)

    def _omit(self, name: str, reason: str) -> None:
        if self._required:
            raise CandleError(f"cannot compute {name}: {reason}")
        self.omitted[name] = reason

    def measure(self, result: Image, gt: Image) -> dict[str, Any]:
        """One pair's values, for `summarise`. A metric that cannot run has none."""
        result, gt = self.protocol.conform(result), self.protocol.conform(gt)
        return {
            name: metric(result, gt)
            for name, metric in self.metrics.items()
            if name not in self._skipped
        }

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

    def score(
        self, pictures: Sequence[Picture], gts: Sequence[Picture], progress: Progress = SILENT
    ) -> Scores:
        def decode(pair: tuple[Picture, Picture]) -> list[Image]:
            return list(map_ahead(Picture.read, pair, 2))

        decoded = map_ahead(decode, zip(pictures, gts, strict=True), workers=1)
        return self.summarise(
            [self.measure(*pair) for pair in progress.track("scoring", decoded, len(gts))]
        )
