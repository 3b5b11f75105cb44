"""What training takes its examples from, and the usual source: pairs on disk."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from numpy.random import Generator

from candle_cli.data.pairs import Pair
from candle_cli.encoders.geometry import DepthConfig, read_geometry
from candle_cli.imaging.images import Image, Size, read_image, size_of
from candle_cli.imaging.resizing import to_working_size


class Context(NamedTuple):
    """The whole input that a crop was cut from, and the crop's window as `Priors` defines it."""

    image: Image
    window: tuple[float, float, float, float]


class Example(NamedTuple):
    input: Image
    gt: Image
    geometry: Image | None = None
    """Of the whole image, if there is a context."""
    context: Context | None = None


class Source(Protocol):
    def __len__(self) -> int: ...

    def crop(self, index: int, side: int, rng: Generator) -> Example:
        """A random square of the example."""

    def whole(self, index: int) -> Example:
        """The example at working size, the same on every call."""


def random_square(size: Size, side: int, rng: Generator) -> tuple[slice, slice]:
    x, y = (int(rng.integers(length - side + 1)) for length in size)
    return slice(y, y + side), slice(x, x + side)


@dataclass(frozen=True)
class PairSource:
    pairs: Sequence[Pair]
    size: Size
    geometry: str = "none"
    depth: DepthConfig | None = None
    with_context: bool = False

    def __len__(self) -> int:
        return len(self.pairs)

    def whole(self, index: int) -> Example:
        pair = self.pairs[index]
        image, gt = (to_working_size(read_image(path), self.size) for path in (pair.input, pair.gt))
        path = {"depth": pair.depth, "normals": pair.normal}.get(self.geometry)
        return Example(image, gt, read_geometry(path, size_of(image), self.depth) if path else None)

    def crop(self, index: int, side: int, rng: Generator) -> Example:
        image, gt, geometry, _ = self.whole(index)
        square = random_square(size_of(image), side, rng)
        if self.with_context:
            (width, height), (rows, columns) = size_of(image), square
            x, y = (2 * columns.start + side) / width - 1, (2 * rows.start + side) / height - 1
            context = Context(image, (x, y, side / width, side / height))
            return Example(image[square], gt[square], geometry, context)
        return Example(image[square], gt[square], None if geometry is None else geometry[square])
