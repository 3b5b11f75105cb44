"""Ranks, and whether a difference is more than noise. SciPy is slow to import, so it is lazy."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from candle_cli.metrics.metric import Metric

RESAMPLES = 10_000
MIN_SCENES = 6
"""With fewer scenes, one of two equal models wins them all more than 5% of the time."""


def ranks(values: Sequence[float], *, higher_is_better: bool = False) -> list[int]:
    """The rank of each value, starting at 1. Ties share the better rank, and NaN comes last."""
    from scipy.stats import rankdata

    keys = np.multiply(values, -1.0 if higher_is_better else 1.0)
    return [int(rank) for rank in rankdata(np.nan_to_num(keys, nan=np.inf), "min")]


def rank_sums(rows: Sequence[Mapping[str, float]], metrics: Iterable[Metric]) -> list[int]:
    """Rank the rows by each metric, and add up each row's ranks. Lower is better."""
    columns = [
        ranks([row[metric.name] for row in rows], higher_is_better=metric.higher_is_better)
        for metric in metrics
    ]
    return [sum(row) for row in zip(*columns, strict=True)]


def best_median_worst(values: Sequence[float], *, higher_is_better: bool) -> dict[int, str]:
    """The indices of up to three values, each with its word. A NaN is never chosen."""
    known = [index for index, value in enumerate(values) if not math.isnan(value)]
    order = sorted(known, key=values.__getitem__, reverse=higher_is_better)
    if len(order) == 1:
        return {order[0]: "only image"}
    median = {order[len(order) // 2]: "median"} if len(order) > 2 else {}
    return {order[0]: "best"} | median | {order[-1]: "worst"}


def mean_and_std(values: Sequence[float]) -> tuple[float, float]:
    """The mean and the sample standard deviation. The latter is NaN for a single value."""
    mean = statistics.mean(values)
    return mean, statistics.stdev(values) if len(values) > 1 and math.isfinite(mean) else math.nan


class Gap(NamedTuple):
    """One row minus another, in one metric."""

    mean: float
    low: float
    high: float
    """`low` and `high` bound the 95% interval. They are NaN when there is only one scene."""
    higher: int
    lower: int
    """The number of images in which the first row's value is higher, and lower."""
    verdict: Literal["better", "worse", "within noise", "unknown"]


def paired_gap(
    first: Sequence[float],
    second: Sequence[float],
    scenes: Sequence[str],
    metric: Metric,
    margin: float = 0,
    comparisons: int = 1,
) -> Gap:
    """The one rule for certainty: a difference counts if its 95% interval excludes zero.

    The lists have an item for each image. The bootstrap draws whole scenes, because a scene's
    images are correlated. `margin` is that of the seeds. With several `comparisons`, the interval
    is widened by Bonferroni's rule, so that the 95% holds for all of them together.
    """
    from scipy.stats import bootstrap

    # Two infinite PSNRs count as equal. An image with a NaN value is left out.
    gaps = np.array([0.0 if a == b else a - b for a, b in zip(first, second, strict=True)])
    known = ~np.isnan(gaps)
    gaps, members = gaps[known], np.unique(np.array(scenes)[known], return_inverse=True)[1]
    sums, sizes = np.bincount(members, gaps), np.bincount(members)
    mean = statistics.mean(gaps.tolist()) if len(gaps) else math.nan
    low = high = math.nan
    if len(sums) > 1 and np.isfinite(sums).all():
        low, high = bootstrap(
            (sums, sizes),
            lambda sums, sizes, axis: sums.sum(axis) / sizes.sum(axis),
            paired=True,
            method="percentile",
            n_resamples=RESAMPLES,
            batch=1000,
            random_state=np.random.default_rng(0),
        ).confidence_interval
        # A bootstrap of few scenes has no far tails, so Student's t gives the widening.
        wider = _t_limit(len(sums) - 1, comparisons) / _t_limit(len(sums) - 1, 1)
        # The errors from scenes and from seeds are independent, so their squares add up.
        below, above = (math.hypot(wider * (end - mean), margin) for end in (low, high))
        low, high = mean - below, mean + above
    numbers = mean, low, high, int((gaps > 0).sum()), int((gaps < 0).sum())
    if len(sums) < MIN_SCENES or math.isnan(low):
        return Gap(*numbers, "unknown")
    if low <= 0 <= high:
        return Gap(*numbers, "within noise")
    return Gap(*numbers, "better" if metric.is_better(mean, 0) else "worse")


def seed_margin(
    first: Sequence[float], second: Sequence[float], *, is_paired: bool, comparisons: int = 1
) -> float:
    """Half the width of Student's 95% interval for the difference of two means over seeds.

    The variance is pooled, so a row with one seed is assumed to vary as much as the other.
    """
    samples = (
        [[a - b for a, b in zip(first, second, strict=True)]] if is_paired else [first, second]
    )
    degrees = sum(len(each) - 1 for each in samples)
    if not degrees:
        return 0.0
    squares = sum(mean_and_std(each)[1] ** 2 * (len(each) - 1) for each in samples if each[1:])
    variance = squares / degrees * sum(1 / len(each) for each in samples)
    return _t_limit(degrees, comparisons) * math.sqrt(variance)


def _t_limit(degrees: int, comparisons: int) -> float:
    from scipy.stats import t

    return float(t.ppf(1 - 0.025 / comparisons, degrees))
