"""An endless, numbered stream of crops.

Sample n depends on the seed and on n alone. So a resumed run, or one on more devices, sees exactly
the same data, and no loader state needs saving.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from candle_cli.imaging.flips import D4, FLIPS, FlipRotation
from candle_cli.training.batches import HostBatch
from candle_cli.training.sources import Sample, Source

AUGMENTATIONS = {"d4": D4, "flips": FLIPS, "none": D4[:1]}


class Request(NamedTuple):
    """One process's part of a step."""

    step: int
    numbers: range
    micro_batch: int


@lru_cache(maxsize=16)
def _shuffled(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)


@dataclass(frozen=True)
class Crops:
    sources: Sequence[Source]
    weights: Sequence[float]
    side: int
    seed: int
    augment: str = "d4"

    def micro_batches(self, request: Request) -> list[HostBatch]:
        """Samples share a micro-batch only if their whole images have one shape."""
        by_shape = defaultdict(list)
        for number in request.numbers:
            sample, symmetry = self.sample(number, request.step)
            shape = sample.context.image.shape[:2] if sample.context else ()
            by_shape[shape[::-1] if symmetry.swap else shape].append((sample, symmetry))
        return [
            HostBatch.of(samples[offset::passes])
            for samples in by_shape.values()
            for passes in [-(-len(samples) // request.micro_batch)]
            for offset in range(passes)
        ]

    def sample(self, number: int, step: int) -> tuple[Sample, FlipRotation]:
        rng = np.random.default_rng([self.seed, 0, number])
        source, index = self._pick(number, rng)
        sample, symmetries = source.crop(index, self.side, rng), AUGMENTATIONS[self.augment]
        symmetry = symmetries[rng.integers(len(symmetries))]
        if sample.context and self.augment == "d4":
            # A step's images are all tall or all wide, so that their tokens form one batch.
            height, width = sample.context.image.shape[:2]
            is_tall = np.random.default_rng([self.seed, 2, step]).random() < 0.5
            symmetry = symmetry._replace(swap=is_tall != (height > width))
        return sample, symmetry

    def _pick(self, number: int, rng: np.random.Generator) -> tuple[Source, int]:
        if self.weights:
            odds = np.array(self.weights) / sum(self.weights)
            source = self.sources[rng.choice(len(odds), p=odds)]
            return source, int(rng.integers(len(source)))
        # Without weights, every pair comes once in each epoch.
        ends = np.cumsum([len(source) for source in self.sources])
        epoch, place = divmod(number, int(ends[-1]))
        index = int(_shuffled(self.seed, epoch, int(ends[-1]))[place])
        which = int(np.searchsorted(ends, index, side="right"))
        return self.sources[which], index - int(ends[which]) + len(self.sources[which])
