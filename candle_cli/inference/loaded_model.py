"""What `candle_cli.load` returns: a pipeline that takes arrays, tensors and files."""

import os
from functools import partial
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.reading import read_photo
from candle_cli.imaging.writing import encode, reduced_to_format
from candle_cli.inference.photo_files import claim_result, result_dtype
from candle_cli.inference.pipeline import Pipeline
from candle_cli.inference.settings import FileSettings
from candle_cli.runtime.progress import Progress

_File = str | os.PathLike[str]


class LoadedModel:
    """What `candle_cli.load` returns. Call it to restore an image to white light."""

    def __init__(self, pipeline: Pipeline, progress: Progress) -> None:
        self._pipeline, self._progress = pipeline, progress
        self._restore = partial(pipeline, progress=progress)

    @overload
    def __call__(self, image: Tensor, map_file: _File | None = None) -> Tensor: ...
    @overload
    def __call__(self, image: Image | _File, map_file: _File | None = None) -> Image: ...

    def __call__(self, image: Any, map_file: _File | None = None) -> Any:
        """Restore an H×W×3 RGB array, an image file, or a 3×H×W or B×3×H×W tensor.

        Values are uint8, uint16, or floats from 0 to 1. The result has the same shape, type and
        device, and no gradient; a file gives an sRGB array. `map_file` is the image's depth or
        normal map, for a model that takes one.
        """
        geometry = Path(map_file) if map_file else None
        if isinstance(image, Tensor):
            return self._restore_tensor(image, geometry)
        if isinstance(image, str | os.PathLike):
            photo = read_photo(Path(image))
            return self._restore_photo(photo, photo.pixels.dtype, geometry).shown()
        return self._restore(image, geometry)

    def save(
        self,
        source: _File,
        target: _File,
        *,
        quality: int | None = None,
        bit_depth: int | None = None,
        overwrite: bool = False,
        map_file: _File | None = None,
    ) -> None:
        """Restore the file `source` into `target`, as `candle infer SOURCE -o TARGET` does."""
        files = FileSettings.parse({"quality": quality, "bit_depth": bit_depth}, "save")
        source, target = Path(source), Path(target)
        claimed = claim_result(target, [source], files, overwrite=overwrite)
        photo = read_photo(source)
        dtype = result_dtype(target.name, files, is_input_deep=photo.pixels.itemsize > 1)
        result = self._restore_photo(
            photo, dtype, Path(map_file) if map_file else None, target.suffix
        )
        claimed.write(encode(result, target.suffix, quality))

    def _restore_photo(
        self, photo: Photo, dtype: Any, map_file: Path | None, suffix: str = ".png"
    ) -> Photo:
        result, record = self._pipeline.run(photo, dtype, map_file)
        result = reduced_to_format(result, suffix)
        for note in (*record.notes, *result.notes):
            self._progress.notice(note)
        return result

    def _restore_tensor(self, images: Tensor, map_file: Path | None) -> Tensor:
        if images.ndim not in (3, 4) or images.shape[-3] != 3 or not images.numel():
            shape = tuple(images.shape)
            raise CandleError(f"expected a 3×H×W or B×3×H×W tensor, and got the shape {shape}")
        batch = images.detach().reshape(-1, *images.shape[-3:]).permute(0, 2, 3, 1)
        if map_file and len(batch) > 1:
            raise CandleError("a map belongs to one image; restore the batch one by one")
        arrays = (batch.float() if batch.is_floating_point() else batch).cpu().numpy()
        results = torch.from_numpy(np.stack([self._restore(each, map_file) for each in arrays]))
        results = results.permute(0, 3, 1, 2).reshape(images.shape).contiguous()
        return results.to(images.device, images.dtype)
