"""Comparing runs: their seeds, their ranks, and whether a difference is more than noise."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from candle_cli.metrics.metric import Metric
from candle_cli.runtime.progress import Progress
from candle_cli.scoring.scorer import Scores

RESAMPLES = 10_000
MIN_SCENES = 6
"""With fewer scenes, one of two equal models wins them all more than 5% of the time."""


def ranks(values: Sequence[float], *, higher_is_better: bool = False) -> list[int]:
    """The rank of each value, starting at 1. Ties share the better rank, and NaN comes last."""
    sign = -1 if higher_is_better else 1
    keys = [(True, 0.0) if math.isnan(value) else (False, sign * value) for value in values]
    return [1 + sum(other < key for other in keys) for key in keys]


def rank_sums(rows: Sequence[Mapping[str, float]], metrics: Iterable[Metric]) -> list[int]:
    """Rank the rows by each metric, and add up each row's ranks. Lower is better."""
    columns = [
        ranks([row[metric.name] for row in rows], higher_is_better=metric.higher_is_better)
        for metric in metrics
    ]
    return [sum(column[index] for column in columns) for index in range(len(rows))]


def mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    """The mean and the sample standard deviation. The latter is NaN for a single value."""
    mean = sum(values) / len(values)
    squares = sum((value - mean) ** 2 for value in values)
    return mean, math.sqrt(squares / (len(values) - 1)) if len(values) > 1 else math.nan


@dataclass(frozen=True)
class Variant:
    """One method: the runs that were given one name. They are its seeds."""

    name: str
    locations: Sequence[str]
    """The checkpoint or folder of each seed."""
    seeds: Sequence[Scores]

    def values(self, metric: str) -> list[float]:
        """The score of each seed."""
        return [seed.mean[metric] for seed in self.seeds]

    @cached_property
    def mean(self) -> dict[str, float]:
        return {name: mean_and_std(self.values(name))[0] for name in self.seeds[0].mean}

    @cached_property
    def std(self) -> dict[str, float]:
        return {name: mean_and_std(self.values(name))[1] for name in self.mean}

    @cached_property
    def images(self) -> dict[str, list[float]]:
        """The values of each image, averaged over the seeds."""
        return {
            name: np.mean([seed.images[name] for seed in self.seeds], 0).tolist()
            for name in self.seeds[0].images
        }

    @property
    def title(self) -> str:
        return f"{self.name} ({len(self.seeds)} seeds)" if len(self.seeds) > 1 else self.name

    def show(self, metric: Metric) -> str:
        mean, std = self.mean[metric.name], self.std[metric.name]
        return metric.show(mean) + ("" if math.isnan(std) else f" ± {metric.show(std)}")

    def seeds_document(self) -> dict[str, Any]:
        """The keys that several seeds add to `--json`."""
        seeds = [
            {"location": location, "mean": seed.mean}
            for location, seed in zip(self.locations, self.seeds, strict=True)
        ]
        return {"std": self.std, "seeds": seeds} if len(seeds) > 1 else {}

    def warn_of_copies(self, progress: Progress) -> None:
        if len({repr(seed) for seed in self.seeds}) < len(self.seeds):
            progress.notice(
                f"two seeds of {self.name} have identical scores. If they are the same run, the "
                "standard deviation is too small"
            )


@dataclass(frozen=True)
class PairedDifference:
    """One variant minus another, in one metric."""

    mean: float
    low: float
    high: float
    """`low` and `high` bound the 95% interval. They are NaN when there is only one scene."""
    higher: int
    lower: int
    """The number of images in which the first variant's value is higher, and lower."""
    verdict: Literal["better", "worse", "within noise", "unknown"]

    def interval(self, metric: Metric) -> str:
        if self.verdict == "unknown":
            return "-"
        return f"{metric.show(self.low, '+')} to {metric.show(self.high, '+')}"

    def wins_and_losses(self, metric: Metric) -> tuple[int, int]:
        """The number of images in which the first variant is better, and worse."""
        return (self.higher, self.lower) if metric.higher_is_better else (self.lower, self.higher)


@dataclass(frozen=True)
class Comparison:
    """The first variant minus the second."""

    first: Variant
    second: Variant
    scenes: int
    gaps: dict[str, PairedDifference]

    @property
    def covers_seeds(self) -> bool:
        return len(self.first.seeds) + len(self.second.seeds) > 2

    @property
    def caveat(self) -> str:
        """What the intervals cover. It is shown wherever they are."""
        if self.scenes < MIN_SCENES:
            needed = f"{self.scenes} of the {MIN_SCENES} needed"
            return f"Too few scenes ({needed}) to test this difference."
        if all(gap.verdict == "unknown" for gap in self.gaps.values()):
            return "This difference cannot be tested, because some scores are not finite."
        if self.covers_seeds:
            return (
                f"The interval covers the {self.scenes} scenes and the spread of the seeds "
                f"({len(self.first.seeds)} against {len(self.second.seeds)})."
            )
        return (
            f"The interval covers scenes only ({self.scenes}), not seeds: another training seed "
            "may reverse the order. To include seeds, give several runs one name, as NAME=PATH."
        )

    def document(self) -> dict[str, Any]:
        covers = ["scenes", "seeds"] if self.covers_seeds else ["scenes"]
        return {name: vars(gap) | {"covers": covers} for name, gap in self.gaps.items()}


def compare(
    first: Variant, second: Variant, metrics: Iterable[Metric], scenes: Sequence[str]
) -> Comparison:
    """The one rule for certainty: a difference counts if its 95% interval excludes zero.

    `scenes` holds the scene of each image. A metric with no value for each image is left out.
    """
    gaps = {m.name: _difference(first, second, m, scenes) for m in metrics if m.per_image}
    return Comparison(first, second, len(set(scenes)), gaps)


def _difference(
    first: Variant, second: Variant, metric: Metric, scenes: Sequence[str]
) -> PairedDifference:
    """A paired bootstrap. It resamples whole scenes, because a scene's images are correlated."""
    values = zip(first.images[metric.name], second.images[metric.name], strict=True)
    # Two infinite PSNRs count as equal. An image with a NaN value is left out.
    gaps = np.array([0.0 if a == b else a - b for a, b in values])
    known = ~np.isnan(gaps)
    gaps, members = gaps[known], np.unique(np.array(scenes)[known], return_inverse=True)[1]
    sums, sizes = np.bincount(members, gaps), np.bincount(members)
    mean = sum(gaps.tolist()) / len(gaps) if len(gaps) else math.nan
    low = high = math.nan
    if len(sums) > 1 and np.isfinite(sums).all():
        rng = np.random.default_rng(0)
        draws = (rng.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
        means = [sums[draw].sum() / sizes[draw].sum() for draw in draws]
        low, high = np.quantile(means, [0.025, 0.975]).tolist()
        # The errors from scenes and from seeds are independent, so their squares add up.
        if margin := _seed_margin(first, second, metric.name):
            low, high = (
                mean - math.hypot(mean - low, margin),
                mean + math.hypot(high - mean, margin),
            )
    counts = int((gaps > 0).sum()), int((gaps < 0).sum())
    if len(sums) < MIN_SCENES or math.isnan(low):
        return PairedDifference(mean, low, high, *counts, "unknown")
    if low <= 0 <= high:
        return PairedDifference(mean, low, high, *counts, "within noise")
    return PairedDifference(
        mean, low, high, *counts, "better" if metric.is_better(mean, 0) else "worse"
    )


def _seed_margin(first: Variant, second: Variant, metric: str) -> float:
    """Half the width of Student's 95% interval for the difference of two means over seeds.

    The variance is pooled, so a variant with one seed is assumed to vary as much as the other.
    """
    samples = [first.values(metric), second.values(metric)]
    if first.locations == second.locations:  # The same checkpoints with other settings are paired.
        samples = [[a - b for a, b in zip(*samples, strict=True)]]
    degrees_of_freedom = sum(len(sample) - 1 for sample in samples)
    if not degrees_of_freedom:
        return 0.0
    from scipy.special import stdtrit  # Slow to import.

    squares = sum((x - sum(sample) / len(sample)) ** 2 for sample in samples for x in sample)
    variance = squares / degrees_of_freedom * sum(1 / len(sample) for sample in samples)
    return float(stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(variance)
