"""What `candle_cli.load` returns."""

import os
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.io import read_image
from candle_cli.inference.pipeline import Pipeline

_File = str | os.PathLike[str]


class LoadedModel:
    """Turns a photo under coloured light into the same scene under white light."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        # The first release returned the pipeline itself, which has these two.
        self.settings, self.run = pipeline.settings, pipeline.run

    @overload
    def __call__(self, image: Tensor, map_file: _File | None = None) -> Tensor: ...
    @overload
    def __call__(self, image: Image | _File, map_file: _File | None = None) -> Image: ...

    def __call__(self, image: Any, map_file: _File | None = None) -> Any:
        """Restore an H×W×3 RGB array, an image file, or a 3×H×W or B×3×H×W tensor.

        Values are uint8, uint16, or floats from 0 to 1. The result has the same shape, type and
        device, and no gradient; a file gives an array. `map_file` is the image's depth or normal
        map, for a model that takes one.
        """
        geometry = Path(map_file) if map_file else None
        if isinstance(image, Tensor):
            return self._restore_tensor(image, geometry)
        if isinstance(image, str | os.PathLike):
            image = read_image(Path(image))
        return self._pipeline(image, geometry)

    def _restore_tensor(self, images: Tensor, map_file: Path | None) -> Tensor:
        if images.ndim not in (3, 4) or images.shape[-3] != 3 or not images.numel():
            shape = tuple(images.shape)
            raise CandleError(f"expected a 3×H×W or B×3×H×W tensor, and got the shape {shape}")
        batch = images.detach().reshape(-1, *images.shape[-3:]).permute(0, 2, 3, 1)
        if map_file and len(batch) > 1:
            raise CandleError("a map belongs to one image; restore the batch one by one")
        arrays = (batch.float() if batch.is_floating_point() else batch).cpu().numpy()
        results = torch.from_numpy(np.stack([self._pipeline(each, map_file) for each in arrays]))
        results = results.permute(0, 3, 1, 2).reshape(images.shape).contiguous()
        return results.to(images.device, images.dtype)
