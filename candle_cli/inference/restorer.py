"""The interface between a model and the code that runs it, and two wrappers that follow it."""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from candle_cli.imaging.flips import FlipRotation
from candle_cli.runtime.devices import autocast


class Restorer(Protocol):
    """Images are N×3×H×W float32 in [0, 1], of any size. Results have the same shape."""

    def prepare(self, overview: Tensor, geometry: Tensor | None) -> Any:
        """What all regions share, from the whole image at working size."""

    def restore(self, regions: Tensor, windows: Tensor | None, context: Any) -> Tensor:
        """`windows` places the regions, as in `Priors`. None means the overview itself."""


class NotFiniteError(ArithmeticError):
    """A network returned NaN or infinity, which would be saved as a black picture."""


@dataclass(frozen=True)
class AtPrecision:
    """Runs a restorer under autocast. Its results are float32, finite, and within [0, 1]."""

    restorer: Restorer
    precision: str

    def prepare(self, overview: Tensor, geometry: Tensor | None) -> Any:
        with autocast(overview.device, self.precision):
            return self.restorer.prepare(overview, geometry)

    def restore(self, regions: Tensor, windows: Tensor | None, context: Any) -> Tensor:
        with autocast(regions.device, self.precision):
            restored = self.restorer.restore(regions, windows, context).float()
        if not restored.sum().isfinite():
            raise NotFiniteError
        return restored.clamp(0, 1)


@dataclass(frozen=True)
class TTA:
    """Test-time augmentation: the mean over flipped and turned copies, each with its context."""

    restorer: Restorer
    symmetries: tuple[FlipRotation, ...]

    def prepare(self, overview: Tensor, geometry: Tensor | None) -> list[Any]:
        return [
            self.restorer.prepare(
                symmetry.apply(overview),
                None if geometry is None else symmetry.apply_to_vectors(geometry),
            )
            for symmetry in self.symmetries
        ]

    def restore(self, regions: Tensor, windows: Tensor | None, context: list[Any]) -> Tensor:
        total = torch.zeros_like(regions)
        for symmetry, shared in zip(self.symmetries, context, strict=True):
            moved = None if windows is None else symmetry.apply_to_windows(windows)
            total += symmetry.undo(self.restorer.restore(symmetry.apply(regions), moved, shared))
        return total / len(self.symmetries)
