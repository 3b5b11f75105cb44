"""Figures of a whole set: FID, and the interval of a paired difference."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

RESAMPLES = 10_000


def frechet_distance(first: ArrayLike, second: ArrayLike) -> float:
    """Between two sets of at least two feature rows.

    The trace of √(Σ₁Σ₂) is the sum of the singular values of a·bᵀ, for centred and scaled a and b.
    That needs no matrix square root, which is slow and turns complex on small sets.
    """
    x, y = (np.asarray(features, np.float64) for features in (first, second))
    a, b = _covariance_root(x), _covariance_root(y)
    scale = np.square(x.mean(0) - y.mean(0)).sum() + np.square(a).sum() + np.square(b).sum()
    distance = float(scale - 2 * np.linalg.svd(a @ b.T, compute_uv=False).sum())
    return distance if distance > 1e-12 * scale else 0.0


def _covariance_root(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """R of a QR has the same covariance as the rows, and never more rows than columns."""
    return np.asarray(np.linalg.qr((rows - rows.mean(0)) / np.sqrt(len(rows) - 1), mode="r"))


@dataclass(frozen=True)
class Difference:
    """One run minus another. The 95% interval is NaN when there is only one scene."""

    mean: float
    low: float
    high: float
    higher: int
    lower: int
    """In how many images the first run's value is higher, and lower."""


def paired_difference(
    first: Sequence[float], second: Sequence[float], scenes: Sequence[str]
) -> Difference:
    """A bootstrap that draws whole scenes, since the images of one scene rise and fall together."""
    # Two infinite PSNRs are equal, and a value that one image lacks says nothing either way.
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
    return Difference(mean, float(low), float(high), int((gaps > 0).sum()), int((gaps < 0).sum()))
