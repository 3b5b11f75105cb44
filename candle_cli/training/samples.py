"""An endless, numbered stream of crops.

Sample n depends on the recipe and on n alone. So a resumed run, or one on more devices, sees
exactly the same data, and no loader state needs saving.

With several crops per image, the stream takes `POOL` images, gives the first crop of each, then
the second crop of each, and so on. So a batch still holds different images, while each image is
decoded and encoded only once.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from candle_cli.training.augmentation import FLIP_SETS, Augmentation
from candle_cli.training.batches import Arrays, HostBatch, ImageKey, to_arrays
from candle_cli.training.sources import Source

POOL = 24
"""How many images are being cropped at one time.

It is a multiple of the usual numbers of GPUs, so that all crops of an image go to the same GPU.
"""


class Request(NamedTuple):
    """One process's part of a step."""

    step: int
    numbers: range
    micro_batch: int


class _CroppedImage(NamedTuple):
    number: int
    key: ImageKey | None
    """None if the crops come without their whole image."""
    crops: list[Arrays]


@lru_cache(maxsize=16)
def _shuffled(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)


@dataclass(frozen=True)
class Crops:
    sources: Sequence[Source]
    weights: Sequence[float]
    side: int
    seed: int
    augmentation: Augmentation
    per_image: int = 1
    first: int = 0
    """The number of the stage's first sample. Each stage begins a new pass over the pairs."""
    _pool: dict[int, _CroppedImage] = field(default_factory=dict, init=False, repr=False)

    def micro_batches(self, request: Request) -> list[HostBatch]:
        """Samples share a micro-batch only if their whole images have one shape."""
        by_shape = defaultdict(list)
        for number in request.numbers:
            arrays, key = self.sample(number, request.step)
            by_shape[arrays["overview"].shape if key else ()].append((arrays, key))
        batches = []
        for samples in by_shape.values():
            passes = -(-len(samples) // request.micro_batch)
            for part in (samples[offset::passes] for offset in range(passes)):
                keys = [key for _, key in part if key]
                batches.append(HostBatch.stack([arrays for arrays, _ in part], keys))
        return batches

    def sample(self, number: int, step: int) -> tuple[Arrays, ImageKey | None]:
        if self.per_image == 1:
            image = self._crop_image(number, group=step)
            return image.crops[0], image.key
        pool_number, place = divmod(number - self.first, POOL * self.per_image)
        crop_number, slot = divmod(place, POOL)
        image_number = self.first + pool_number * POOL + slot
        if slot not in self._pool or self._pool[slot].number != image_number:
            self._pool[slot] = self._crop_image(image_number, group=pool_number)
        return self._pool[slot].crops[crop_number], self._pool[slot].key

    def _crop_image(self, number: int, group: int) -> _CroppedImage:
        """Read image `number` of the stream, and cut all of its crops.

        Images with the same `group` are rotated to be all tall or all wide, to form one batch.
        """
        rng = np.random.default_rng([self.seed, 0, number])
        source, index = self._pick(number, rng)
        crops = source.crops(index, self.side, self.per_image, rng, self.augmentation.change)
        flips, context = FLIP_SETS[self.augmentation.flips], crops[0].context
        flip = flips[rng.integers(len(flips))]
        if context and self.augmentation.flips == "d4":
            height, width = context.image.shape[:2]
            is_tall = np.random.default_rng([self.seed, 2, group]).random() < 0.5
            flip = flip._replace(swap=is_tall != (height > width))
        key = ImageKey(context.file or number, flip) if context else None
        return _CroppedImage(number, key, to_arrays(crops, flip))

    def _pick(self, number: int, rng: np.random.Generator) -> tuple[Source, int]:
        if self.weights:
            odds = np.array(self.weights) / sum(self.weights)
            source = self.sources[rng.choice(len(odds), p=odds)]
            return source, int(rng.integers(len(source)))
        # Without weights, every pair comes once before any comes again.
        ends = np.cumsum([len(source) for source in self.sources])
        count = int(ends[-1])
        passes, place = divmod(number - self.first, count)
        index = int(_shuffled(self.seed, math.ceil(self.first / count) + passes, count)[place])
        which = int(np.searchsorted(ends, index, side="right"))
        return self.sources[which], index - int(ends[which]) + len(self.sources[which])
