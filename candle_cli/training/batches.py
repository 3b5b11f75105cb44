"""From samples to a batch of tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.flips import D4, FlipRotation
from candle_cli.training.sources import Sample

Arrays = dict[str, Any]
"""Channels-first arrays, named as the fields of `Batch`."""


class ImageKey(NamedTuple):
    """Identifies a whole input image. Images with equal keys have equal tokens."""

    origin: Path | int
    """Its file or, if an augmentation has changed it, its number in the stream of images."""
    flip: FlipRotation


@dataclass(frozen=True)
class Batch:
    """Images are B×3×H×W, from 0 to 1. `Priors` describes the other tensors."""

    input: Tensor
    gt: Tensor
    geometry: Tensor | None = None
    overview: Tensor | None = None
    windows: Tensor | None = None
    image_keys: Sequence[ImageKey] = ()
    """One for each image of `overview`."""


@dataclass
class HostBatch:
    """A batch on its way from a loader process.

    Arrays travel by pipe. Tensors would need shared memory, of which a container has little.
    """

    arrays: Arrays
    image_keys: Sequence[ImageKey] = ()

    @classmethod
    def stack(cls, samples: Sequence[Arrays], image_keys: Sequence[ImageKey] = ()) -> "HostBatch":
        arrays = {name: _stack([sample[name] for sample in samples]) for name in samples[0]}
        return cls(arrays, image_keys)

    def pin_memory(self) -> "HostBatch":
        pinned = {name: torch.as_tensor(array).pin_memory() for name, array in self.arrays.items()}
        return HostBatch(pinned, self.image_keys)

    def to(self, device: torch.device) -> Batch:
        tensors = {}
        for name, array in self.arrays.items():
            # On MPS, a non-blocking copy may read the array after it has been freed.
            tensor = torch.as_tensor(array).to(device, non_blocking=device.type == "cuda")
            tensors[name] = tensor if tensor.is_floating_point() else tensor.float().div_(255)
        return Batch(**tensors, image_keys=self.image_keys)


def to_arrays(crops: Sequence[Sample], flip: FlipRotation) -> list[Arrays]:
    """Flip the crops of one image, and put their channels first. They share their overview."""
    context = crops[0].context
    overview = _flipped_planes(context.image, flip) if context else None
    samples = []
    for crop in crops:
        arrays = {"input": _flipped_planes(crop.input, flip), "gt": _flipped_planes(crop.gt, flip)}
        if crop.geometry is not None:
            vectors = torch.from_numpy(_flipped_planes(crop.geometry, D4[0]))
            arrays["geometry"] = flip.apply_to_vectors(vectors).numpy()
        if crop.context:
            window = flip.apply_to_windows(torch.tensor(crop.context.window)).numpy()
            arrays |= {"overview": overview, "windows": window}
        samples.append(arrays)
    return samples


def as_batch(sample: Sample, device: torch.device, flip: FlipRotation = D4[0]) -> Batch:
    return HostBatch.stack(to_arrays([sample], flip)).to(device)


def _flipped_planes(image: Image, flip: FlipRotation) -> Any:
    """`flip.apply` for an H×W×C array. OpenCV does this several times faster than torch."""
    planes = cv2.split(image if image.dtype == np.uint8 else to_float(image))
    if flip.flip_x:
        planes = [cv2.flip(plane, 1) for plane in planes]
    if flip.flip_y:
        planes = [cv2.flip(plane, 0) for plane in planes]
    return np.stack([cv2.transpose(plane) for plane in planes] if flip.swap else planes)


def _stack(arrays: list[Image]) -> Image:
    """Bytes stay bytes, which are a quarter as much to copy."""
    is_mixed = len({array.dtype for array in arrays}) > 1
    return np.ascontiguousarray(np.stack([to_float(a) if is_mixed else a for a in arrays]))
