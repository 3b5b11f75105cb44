"""Where training samples come from: the `Source` interface, and pairs of image files."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from numpy.random import Generator

from candle_cli.data.pairs import Pair
from candle_cli.encoders.depth import DepthConfig, read_geometry
from candle_cli.imaging.arrays import Image, size_of, to_working_size
from candle_cli.imaging.io import read_image
from candle_cli.imaging.sizes import Size


class Context(NamedTuple):
    """The whole input image that a crop was cut from, and where the crop lies in it."""

    image: Image
    window: tuple[float, float, float, float]
    """The crop's centre and half sizes, as in `Priors.windows`."""


class Sample(NamedTuple):
    input: Image
    gt: Image
    geometry: Image | None = None
    """Normals, and perhaps 3D points. With a context, they cover the whole image."""
    context: Context | None = None


class Source(Protocol):
    """A data set, as the trainer sees it."""

    def __len__(self) -> int: ...

    def crop(self, index: int, side: int, rng: Generator) -> Sample:
        """A random square crop, for training."""

    def whole(self, index: int) -> Sample:
        """The whole sample at working size, for validation. It is the same on every call."""


def random_square(size: Size, side: int, rng: Generator) -> tuple[slice, slice]:
    """The rows and columns of a random crop."""
    x, y = (int(rng.integers(length - side + 1)) for length in size)
    return slice(y, y + side), slice(x, x + side)


@dataclass(frozen=True)
class PairSource:
    """Pairs of files, resized to the working size."""

    pairs: Sequence[Pair]
    size: Size
    geometry: str = "none"
    depth: DepthConfig | None = None
    with_context: bool = False
    """Whether each crop comes with its whole image, for the encoder."""

    def __len__(self) -> int:
        return len(self.pairs)

    def whole(self, index: int) -> Sample:
        pair = self.pairs[index]
        image, gt = (to_working_size(read_image(path), self.size) for path in (pair.input, pair.gt))
        path = {"depth": pair.depth, "normals": pair.normal}.get(self.geometry)
        return Sample(image, gt, read_geometry(path, size_of(image), self.depth) if path else None)

    def crop(self, index: int, side: int, rng: Generator) -> Sample:
        image, gt, geometry, _ = self.whole(index)
        square = random_square(size_of(image), side, rng)
        if self.with_context:
            (width, height), (rows, columns) = size_of(image), square
            x, y = (2 * columns.start + side) / width - 1, (2 * rows.start + side) / height - 1
            context = Context(image, (x, y, side / width, side / height))
            return Sample(image[square], gt[square], geometry, context)
        return Sample(image[square], gt[square], None if geometry is None else geometry[square])
