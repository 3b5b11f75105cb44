"""Comparing runs: their ranks, and a confidence interval for the difference between two."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from candle_cli.metrics.metric import Metric

RESAMPLES = 10_000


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


@dataclass(frozen=True)
class PairedDifference:
    """One run minus another, in one metric."""

    mean: float
    low: float
    high: float
    """`low` and `high` bound the 95% interval. They are NaN when there is only one scene."""
    higher: int
    lower: int
    """The number of images in which the first run's value is higher, and lower."""

    @property
    def is_within_noise(self) -> bool:
        return self.low <= 0 <= self.high

    def wins_and_losses(self, metric: Metric) -> tuple[int, int]:
        """The number of images in which the first run is better, and worse."""
        return (self.higher, self.lower) if metric.higher_is_better else (self.lower, self.higher)


def paired_difference(
    first: Sequence[float], second: Sequence[float], scenes: Sequence[str]
) -> PairedDifference:
    """A paired bootstrap. It resamples whole scenes, because a scene's images are correlated."""
    # Two infinite PSNRs count as equal. An image with a NaN value is left out.
    gaps = np.array([0.0 if a == b else a - b for a, b in zip(first, second, strict=True)])
    known = ~np.isnan(gaps)
    gaps, members = gaps[known], np.unique(np.array(scenes)[known], return_inverse=True)[1]
    sums, sizes = np.bincount(members, gaps), np.bincount(members)
    low = high = np.nan
    if len(sums) > 1 and np.isfinite(sums).all():
        rng = np.random.default_rng(0)
        draws = (rng.integers(len(sums), size=len(sums)) for _ in range(RESAMPLES))
        low, high = np.quantile(
            [sums[draw].sum() / sizes[draw].sum() for draw in draws], [0.025, 0.975]
        )
    mean = sum(gaps.tolist()) / len(gaps) if len(gaps) else np.nan
    return PairedDifference(
        mean, float(low), float(high), int((gaps > 0).sum()), int((gaps < 0).sum())
    )
