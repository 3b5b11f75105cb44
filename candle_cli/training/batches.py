"""From examples to a batch of tensors, and what a network is given of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.flips import D4, FlipRotation
from candle_cli.models.priors import Priors
from candle_cli.training.sources import Sample

Batch = dict[str, Tensor]
"""`input` and `truth`; perhaps `geometry`; and, for crops in context, `overview` and `windows`."""


@dataclass
class HostBatch:
    """A batch on its way from a loader process.

    Arrays travel by pipe. Tensors would need shared memory, of which a container has little.
    """

    arrays: dict[str, Any]

    @classmethod
    def of(cls, samples: Sequence[tuple[Sample, FlipRotation]]) -> "HostBatch":
        turned = [_turned(*sample) for sample in samples]
        return cls({key: _stack([sample[key] for sample in turned]) for key in turned[0]})

    def pin_memory(self) -> "HostBatch":
        return HostBatch({k: torch.as_tensor(v).pin_memory() for k, v in self.arrays.items()})

    def to(self, device: torch.device) -> Batch:
        moved = {
            k: torch.as_tensor(v).to(device, non_blocking=True) for k, v in self.arrays.items()
        }
        return {k: v if v.is_floating_point() else v.float().div_(255) for k, v in moved.items()}


def _turned(example: Sample, symmetry: FlipRotation) -> dict[str, Image]:
    def planes(image: Image) -> Tensor:
        pixels = image if image.dtype == np.uint8 else to_float(image)
        return torch.from_numpy(np.array(pixels.transpose(2, 0, 1), order="C"))

    sample = {key: symmetry.apply(planes(getattr(example, key))) for key in ("input", "gt")}
    if example.geometry is not None:
        sample["geometry"] = symmetry.apply_to_vectors(planes(example.geometry))
    if example.context:
        sample["overview"] = symmetry.apply(planes(example.context.image))
        sample["windows"] = symmetry.apply_to_windows(torch.tensor(example.context.window))
    return {key: value.numpy() for key, value in sample.items()}


def _stack(arrays: list[Image]) -> Image:
    """Bytes stay bytes, which are a quarter as much to copy."""
    is_mixed = len({array.dtype for array in arrays}) > 1
    return np.ascontiguousarray(np.stack([to_float(a) if is_mixed else a for a in arrays]))


def as_batch(example: Sample, device: torch.device) -> Batch:
    return HostBatch.of([(example, D4[0])]).to(device)


def priors_of(batch: Batch, encoder: nn.Module | None, grid: int | None = None) -> Priors:
    semantic = encoder(batch.get("overview", batch["input"]), grid) if encoder else ()
    return Priors(semantic, batch.get("geometry"), batch.get("overview"), batch.get("windows"))
