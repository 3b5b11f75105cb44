"""Where training samples come from: the `Source` interface, and pairs of image files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from numpy.random import Generator

from candle_cli.data.pairs import Pair
from candle_cli.encoders.depth import DepthConfig, read_geometry
from candle_cli.imaging.arrays import Image, size_of, to_working_size
from candle_cli.imaging.reading import read_header, read_image
from candle_cli.imaging.sizes import Size
from candle_cli.synthetic.shadows import jitter_pair
from candle_cli.training.augmentation import Change

MAX_VALIDATION_SIDE = 1536
"""At native size, validation scores the centre of a larger image, so that one pass fits."""


class Context(NamedTuple):
    """The whole input image that a crop was cut from, and where the crop lies in it."""

    image: Image
    window: tuple[float, float, float, float]
    """The crop's centre and half sizes, as in `Priors.windows`."""
    file: Path | None
    """The file that holds this very image. None if an augmentation has changed it."""


class Sample(NamedTuple):
    input: Image
    gt: Image
    geometry: Image | None = None
    """Normals, and perhaps 3D points. With a context, they cover the whole image."""
    context: Context | None = None


class Source(Protocol):
    """A data set, as the trainer sees it."""

    def __len__(self) -> int: ...

    def crops(
        self, index: int, side: int, count: int, rng: Generator, change: Change | None
    ) -> list[Sample]:
        """`count` random square crops of one image, for training. `change` is applied first."""

    def whole(self, index: int) -> Sample:
        """The whole sample at working size, for validation. It is the same on every call."""


def random_square(size: Size, side: int, rng: Generator) -> tuple[slice, slice]:
    """The rows and columns of a random crop."""
    x, y = (int(rng.integers(length - side + 1)) for length in size)
    return slice(y, y + side), slice(x, x + side)


@dataclass(frozen=True)
class PairSource:
    """Pairs of image files."""

    pairs: Sequence[Pair]
    size: Size | None
    """The working size. None leaves each image at its native size."""
    geometry: str = "none"
    depth: DepthConfig | None = None
    with_context: bool = False
    """Whether each crop comes with its whole image, for the encoder."""
    jitter: float = 0.0
    """The probability that a training pair gets photometric augmentation."""
    normals_order: str = "xyz"
    only_shrinks: bool = False
    """Whether an image that is smaller than the working size stays as it is."""

    def __len__(self) -> int:
        return len(self.pairs)

    def largest(self) -> int:
        """The index of the pair whose `whole` has the most pixels."""

        def pixels(index: int) -> int:
            size = read_header(self.pairs[index].input).size
            return math.prod(min(side, MAX_VALIDATION_SIDE) for side in size)

        return 0 if self.size else max(range(len(self)), key=pixels)

    def whole(self, index: int) -> Sample:
        sample = self._read(index)
        if self.size:
            return sample
        top, left = (max(0, n - MAX_VALIDATION_SIDE) // 2 for n in sample.input.shape[:2])
        rows, columns = (slice(start, start + MAX_VALIDATION_SIDE) for start in (top, left))
        return _cut(sample, (rows, columns))

    def crops(
        self, index: int, side: int, count: int, rng: Generator, change: Change | None = None
    ) -> list[Sample]:
        sample = _padded(self._read(index), side)
        file: Path | None = self.pairs[index].input
        jitter = jitter_pair if self.jitter and rng.random() < self.jitter else None
        for each in filter(None, (jitter, change)):
            image, gt = each(sample.input, sample.gt, rng)
            sample, file = Sample(image, gt, sample.geometry), None
        width, height = size_of(sample.input)
        crops = []
        for _ in range(count):
            rows, columns = random_square((width, height), side, rng)
            crop = _cut(sample, (rows, columns))
            if self.with_context:
                x, y = (2 * columns.start + side) / width - 1, (2 * rows.start + side) / height - 1
                context = Context(sample.input, (x, y, side / width, side / height), file)
                crop = crop._replace(geometry=sample.geometry, context=context)
            crops.append(crop)
        return crops

    def _read(self, index: int) -> Sample:
        pair = self.pairs[index]
        image, gt = read_image(pair.input), read_image(pair.gt)
        if self.size and not (
            self.only_shrinks and math.prod(size_of(image)) <= math.prod(self.size)
        ):
            image, gt = to_working_size(image, self.size), to_working_size(gt, self.size)
        path = {"depth": pair.depth, "normals": pair.normal}.get(self.geometry)
        return Sample(
            image,
            gt,
            read_geometry(path, size_of(image), self.depth, self.normals_order) if path else None,
        )


def _cut(sample: Sample, part: tuple[slice, slice]) -> Sample:
    geometry = None if sample.geometry is None else sample.geometry[part]
    return Sample(sample.input[part], sample.gt[part], geometry)


def _padded(sample: Sample, side: int) -> Sample:
    """Extend an image that is smaller than the crop with its mirror image."""
    height, width = sample.input.shape[:2]
    if min(height, width) >= side:
        return sample
    margins = ((0, max(0, side - height)), (0, max(0, side - width)), (0, 0))
    image, gt = np.pad(sample.input, margins, "symmetric"), np.pad(sample.gt, margins, "symmetric")
    geometry = None if sample.geometry is None else np.pad(sample.geometry, margins, "symmetric")
    return Sample(image, gt, geometry)
