"""How a published network's authors test it: their image size, their padding and their tiles."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tiling import OnTile, strips


class Span(NamedTuple):
    """Where a tile lies along one axis of an image."""

    start: int
    stop: int


class Layout(Protocol):
    """How one axis of an image is cut into tiles."""

    @property
    def tile(self) -> int: ...

    def spans(self, length: int) -> list[Span]:
        """They may reach beyond `length`. The image is then extended with its mirror image."""

    def weights(self, span: Span, length: int) -> Tensor:
        """How much each position of a span counts where tiles overlap."""


@dataclass(frozen=True)
class Fewest:
    """As few tiles as cover the axis, in equal steps. Overlaps are averaged."""

    tile: int

    def spans(self, length: int) -> list[Span]:
        last, count = max(0, length - self.tile), math.ceil(length / self.tile)
        step = math.ceil(last / max(1, count - 1))
        starts = (min(number * step, last) for number in range(count))
        return [Span(start, min(start + self.tile, length)) for start in starts]

    def weights(self, span: Span, length: int) -> Tensor:
        return torch.ones(span.stop - span.start)


@dataclass(frozen=True)
class Sliding:
    """Tiles with a fixed overlap, which fade out along a sigmoid.

    Each tile that would cross the end is moved back inside, so the last one may come several times.
    """

    tile: int
    overlap: int

    def spans(self, length: int) -> list[Span]:
        last = max(0, length - self.tile)
        starts = (min(start, last) for start in range(0, length, self.tile - self.overlap))
        return [Span(start, min(start + self.tile, length)) for start in starts]

    def weights(self, span: Span, length: int) -> Tensor:
        side = span.stop - span.start
        ramp = torch.linspace(-6, 6, min(self.overlap, side // 2)).sigmoid()
        return torch.cat([ramp, torch.ones(side - 2 * len(ramp)), ramp.flip(0)])


@dataclass(frozen=True)
class Sections:
    """Equal sections of at most `tile`. Each is run with a margin of a tenth, which is dropped."""

    tile: int

    def _section(self, length: int) -> tuple[int, int, int]:
        count = length // self.tile + 1
        side = math.ceil(length / count)
        return count, side, side // 10

    def spans(self, length: int) -> list[Span]:
        count, side, margin = self._section(length)
        starts = range(0, count * side, side)
        return [Span(max(0, at - margin), min(at + side + margin, count * side)) for at in starts]

    def weights(self, span: Span, length: int) -> Tensor:
        _, side, margin = self._section(length)
        before = margin if span.start else 0
        return F.pad(torch.ones(side), (before, span.stop - span.start - side - before))


@dataclass(frozen=True)
class Tiles:
    """Each tile is restored as an image of its own, so the encoder too sees only that tile."""

    across: Layout
    down: Layout
    batch: int = 1
    """Tiles in one pass. Set it only for a network whose result depends on it."""

    def restore(
        self, run: Callable[[Tensor], Tensor], images: Tensor, on_tile: OnTile = lambda *_: None
    ) -> Tensor:
        """`run` maps a batch of tiles to their results."""
        return torch.cat([self._restore_one(run, image, on_tile) for image in images.split(1)])

    def _restore_one(
        self, run: Callable[[Tensor], Tensor], image: Tensor, on_tile: OnTile
    ) -> Tensor:
        height, width = image.shape[2:]
        rows, columns = self.down.spans(height), self.across.spans(width)
        image = F.pad(image, (0, columns[-1].stop - width, 0, rows[-1].stop - height), "reflect")
        places = list(product(rows, columns))
        # A tile that comes several times is run once, unless the other tiles in a batch matter.
        tiles = list(Counter(places).items()) if self.batch == 1 else [(at, 1) for at in places]
        total, total_weight = torch.zeros_like(image), torch.zeros_like(image[:, :1])
        for group in strips(len(tiles), self.batch):
            batch = torch.cat([image[..., slice(*y), slice(*x)] for (y, x), _ in tiles[group]])
            for result, ((y, x), times) in zip(run(batch), tiles[group], strict=True):
                weight = (
                    times * self.down.weights(y, height)[:, None] * self.across.weights(x, width)
                )
                weight = weight.to(image.device)
                total[..., slice(*y), slice(*x)] += result * weight
                total_weight[..., slice(*y), slice(*x)] += weight
            on_tile(group.stop, len(tiles))
        return (total / total_weight)[..., :height, :width]


@dataclass(frozen=True)
class Procedure:
    """The defaults are candle's own way, which its built-in networks get."""

    size: Size | None = None
    """The authors resize each image to this, with Lanczos. It becomes the working size."""
    tiles: Tiles | None = None
    padding: Literal["replicate", "reflect"] = "replicate"
    min_side: int = 1
    """A smaller image is padded to this, because the network would fail on it."""
    precision: Literal["auto", "fp32"] = "auto"
    encoder_size: Size | None = None
    """The encoder sees each image at this size."""
