"""Test-time augmentation."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from candle_cli.imaging.flips import FlipRotation
from candle_cli.inference.restorer import Restorer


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
