"""Ranking a pool of training inputs by their likeness to each target."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from candle_cli.imaging.tiling import strips
from candle_cli.retrieval.cache import Vector


class Neighbour(NamedTuple):
    pair: int
    similarity: float


def nearest(
    targets: Sequence[Vector],
    pool: Sequence[Vector],
    weights: Sequence[float],
    scenes: Sequence[str],
    top_k: int,
    per_scene: int,
) -> list[list[Neighbour]]:
    """Each target's best `top_k`, by the weighted mean of the embedders' cosine similarities.

    The cap keeps one scene, under its dozens of lightings, from filling the whole list.
    """

    def best_first(similarities: Vector) -> Iterator[Neighbour]:
        taken: Counter[str] = Counter()
        for index in map(int, np.argsort(-similarities, kind="stable")):
            taken[scenes[index]] += 1
            if taken[scenes[index]] <= per_scene:
                yield Neighbour(index, float(similarities[index]))

    found = []
    for rows in strips(len(targets[0]), 256):
        parts = zip(weights, targets, pool, strict=True)
        mean = np.sum(
            [weight / sum(weights) * (ours[rows] @ theirs.T) for weight, ours, theirs in parts], 0
        )
        found += [list(islice(best_first(row), top_k)) for row in mean]
    return found
