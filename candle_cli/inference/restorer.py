"""The interface between a model and the code that runs it, and the wrappers that follow it."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from candle_cli.imaging.flips import D4, FLIPS, FlipRotation
from candle_cli.imaging.shifts import SHIFTS
from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tiling import OnTile
from candle_cli.models.procedure import Tiles
from candle_cli.runtime.devices import autocast

_FLIPS = {"flips": FLIPS, "d4": D4}


class Restorer(Protocol):
    """Images are N×3×H×W float32 in [0, 1], of any size. Results have the same shape."""

    def prepare(self, downscaled: Tensor, geometry: Tensor | None) -> Any:
        """Compute the context that all regions share, from the image at the working size."""

    def restore(self, regions: Tensor, windows: Tensor | None, context: Any) -> Tensor:
        """Restore regions at `windows` (see `Priors`). None means the whole downscaled image."""


class NotFiniteError(ArithmeticError):
    """A network returned NaN or infinity, which would be saved as a black image."""


@dataclass(frozen=True)
class AutocastRestorer:
    """Runs a restorer under autocast. Its results are float32, finite, and within [0, 1]."""

    restorer: Restorer
    precision: str

    def prepare(self, downscaled: Tensor, geometry: Tensor | None) -> Any:
        with autocast(downscaled.device, self.precision):
            return self.restorer.prepare(downscaled, geometry)

    def restore(self, regions: Tensor, windows: Tensor | None, context: Any) -> Tensor:
        with autocast(regions.device, self.precision):
            restored = self.restorer.restore(regions, windows, context).float()
        if not restored.sum().isfinite():
            raise NotFiniteError
        return restored.clamp(0, 1)


@dataclass(frozen=True)
class InAuthorsTiles:
    """Runs a restorer on the tiles of its network's authors, which share no context."""

    restorer: Restorer
    tiles: Tiles
    on_tile: OnTile

    def prepare(self, downscaled: Tensor, geometry: Tensor | None) -> None:
        return None

    def restore(self, regions: Tensor, windows: Tensor | None, context: None) -> Tensor:
        def run(tiles: Tensor) -> Tensor:
            return self.restorer.restore(tiles, None, self.restorer.prepare(tiles, None))

        return self.tiles.restore(run, regions, self.on_tile)


@dataclass(frozen=True)
class Flipped:
    """The mean result over flipped and rotated copies."""

    restorer: Restorer
    transforms: tuple[FlipRotation, ...]

    def prepare(self, downscaled: Tensor, geometry: Tensor | None) -> list[Any]:
        return [
            self.restorer.prepare(
                transform.apply(downscaled),
                None if geometry is None else transform.apply_to_vectors(geometry),
            )
            for transform in self.transforms
        ]

    def restore(self, regions: Tensor, windows: Tensor | None, context: list[Any]) -> Tensor:
        total = torch.zeros_like(regions)
        for transform, shared in zip(self.transforms, context, strict=True):
            moved = None if windows is None else transform.apply_to_windows(windows)
            total += transform.undo(self.restorer.restore(transform.apply(regions), moved, shared))
        return total / len(self.transforms)


@dataclass(frozen=True)
class Shifted:
    """The mean result over shifted copies. For tiles, only the context is shifted."""

    restorer: Restorer

    def prepare(self, downscaled: Tensor, geometry: Tensor | None) -> tuple[Size, list[Any]]:
        return (downscaled.shape[3], downscaled.shape[2]), [
            self.restorer.prepare(
                shift.apply(downscaled), None if geometry is None else shift.apply(geometry)
            )
            for shift in SHIFTS
        ]

    def restore(
        self, regions: Tensor, windows: Tensor | None, context: tuple[Size, list[Any]]
    ) -> Tensor:
        (size, contexts), total = context, torch.zeros_like(regions)
        for shift, shared in zip(SHIFTS, contexts, strict=True):
            if windows is None:
                total += shift.undo(self.restorer.restore(shift.apply(regions), None, shared))
            else:
                total += self.restorer.restore(
                    regions, shift.apply_to_windows(windows, *size), shared
                )
        return total / len(SHIFTS)


def with_tta(restorer: Restorer, tta: str) -> Restorer:
    """Add the test-time augmentation that `--tta` names."""
    if tta == "shifts":
        return Shifted(restorer)
    return Flipped(restorer, _FLIPS[tta]) if tta in _FLIPS else restorer


def tta_passes(tta: str) -> int:
    return len(SHIFTS if tta == "shifts" else _FLIPS.get(tta, [None]))
