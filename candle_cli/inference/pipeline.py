"""Restoring one image: choosing the mode, and recovering from NaN or a lack of memory."""

import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from candle_cli.errors import CandleError, first_line, is_out_of_memory, quote_memory_error
from candle_cli.imaging.arrays import (
    Image,
    convert,
    downscale_to_area,
    full_scale,
    resize,
    shrink,
    size_of,
    to_float,
    to_working_size,
)
from candle_cli.imaging.headers import MAX_PIXELS
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.profiles import has_usual_curve, wide
from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tensors import to_image, to_tensor
from candle_cli.imaging.tiling import OnTile, Region
from candle_cli.inference.gamut import SrgbView
from candle_cli.inference.guided import ColorMap, apply_to_image
from candle_cli.inference.keep import keep_in_result
from candle_cli.inference.restorer import (
    AutocastRestorer,
    InAuthorsTiles,
    NotFiniteError,
    Restorer,
    with_tta,
)
from candle_cli.inference.settings import MIN_TILE, InferenceSettings
from candle_cli.inference.tiled import Tiling, restore_tiled
from candle_cli.models.config import DEFAULT_WORKING_SIZE
from candle_cli.models.inference_model import InferenceModel
from candle_cli.runtime import devices
from candle_cli.runtime.peak_memory import PeakTracker
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.records import ImageRecord

_FLAT_RANGE = 3 / 255
_FLAT_CONTRAST = 0.05
_BYTES_PER_TILE_PIXEL = 4096
_MAX_BATCH = 16
_FULL_SIZE_MODES = ("whole", "tiled-plain")
"""The modes in which the network never restores a downscaled image."""
_MAX_NATIVE_CONTEXT = (2048, 1536)
"""The encoder's cost is quadratic in the pixels, so even at native size it sees no more."""
_TRIAL_SIDE = 256
_NOTICEABLY_SMALLER = 0.8
"""A fraction of the working size's area."""


@dataclass(frozen=True)
class _Attempt:
    mode: str
    precision: str
    tiling: Tiling
    limit: int | None = None
    """The longest side of the network's input. It is set after running out of memory."""


@dataclass(frozen=True)
class _Scene:
    """One photo, as every attempt needs it. The images are in the photo's own profile."""

    image: Image
    downscaled: Image
    geometry: Tensor | None
    view: SrgbView
    alpha: Image | None


class Pipeline:
    """Runs a model on images of any size.

    Call it with an H×W×3 RGB array: uint8, uint16, or floats from 0 to 1. The result has the same
    shape and type.
    """

    def __init__(self, model: InferenceModel, settings: InferenceSettings) -> None:
        self.model, self._device = model, model.device
        self.working_size = settings.working_size or model.working_size
        procedure, is_auto = model.procedure, settings.mode == "auto"
        default_mode = "whole" if self.working_size == "native" else "guided"
        self._mode: str = default_mode if is_auto else settings.mode
        self._enlarges = (
            is_auto and self.working_size == model.working_size and model.is_trained_here
        )
        self._resizes_as_authors = is_auto and self.working_size == procedure.size
        self._authors_tiles = (
            procedure.tiles if settings.mode in ("auto", "guided", "resize") else None
        )
        precision = procedure.precision if settings.precision == "auto" else settings.precision
        self._user_chose_tile = settings.tile is not None
        tile = settings.tile or max(model.tile, MIN_TILE)
        resolved = {
            "tile": tile,
            "overlap": tile // 8 if settings.overlap is None else settings.overlap,
            "tta": settings.choose_tta(model.tta),
            "precision": devices.choose_precision(precision, model.device),
        }
        self.settings = InferenceSettings.parse(settings.document() | resolved, "settings")

    def __call__(
        self, image: Image, map_file: Path | None = None, progress: Progress = SILENT
    ) -> Image:
        image = np.asarray(image)
        _check_array(image)
        pixels = image.astype(np.float32, copy=False) if image.dtype.kind == "f" else image
        result, record = self.run(Photo(pixels), pixels.dtype, map_file)
        for note in record.notes:
            progress.notice(note)
        return result.pixels.astype(image.dtype, copy=False)

    @torch.inference_mode()
    def run(
        self,
        photo: Photo,
        dtype: DTypeLike,
        map_file: Path | None = None,
        on_tile: OnTile = lambda *_: None,
    ) -> tuple[Photo, ImageRecord]:
        """Return the photo with restored pixels of `dtype`, and a record of how they were made."""
        started, strength = time.perf_counter(), self.settings.strength
        if not strength:
            unchanged = replace(photo, pixels=photo.pixels.copy()).as_dtype(dtype)
            return unchanged, ImageRecord(seconds=time.perf_counter() - started, mode="unchanged")
        if not has_usual_curve(photo.profile):  # Downscaling and colour maps need such a curve.
            usual = photo.as_dtype(np.uint16).in_profile(wide())
            restored, record = self.run(usual, np.uint16, map_file, on_tile)
            if dtype == np.uint8:
                return restored.as_dtype(dtype), record
            return restored.in_profile(photo.profile).as_dtype(dtype), record
        image, view = photo.without_hidden_colours(), SrgbView(photo.profile)
        mode = "resize" if self._is_resized(image) else self._mode
        downscaled = to_float(self._downscale(image, mode))
        maps = (
            self.model.geometry(view.to_srgb(downscaled), map_file) if self.model.geometry else None
        )
        geometry = None if maps is None else to_tensor(maps, self._device)
        scene = _Scene(image, downscaled, geometry, view, photo.alpha)
        mode = _choose_mode(mode, image, downscaled)
        attempt, notes = _Attempt(mode, self.settings.precision, self._first_tiling()), []
        while True:
            try:
                result = self._restore(scene, attempt, dtype, on_tile)
                break
            except NotFiniteError:
                if attempt.precision == "fp32":
                    raise CandleError(
                        "the model returned NaN; its weights may be damaged"
                    ) from None
                notes.append(f"{attempt.precision} gave NaN; restarted in fp32")
                attempt = replace(attempt, precision="fp32")
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    if attempt.precision == "fp32":
                        raise
                    notes.append(
                        f"{attempt.precision} failed ({first_line(error)}); restarted in fp32"
                    )
                    attempt = replace(attempt, precision="fp32")
                    continue
                if attempt.mode == self._mode == "whole":
                    attempt = replace(attempt, mode="tiled-plain")
                else:
                    attempt = _with_less_memory(attempt, max(downscaled.shape), error)
                side, batch = attempt.tiling.tile, attempt.tiling.batch
                notes.append(f"out of memory; restarted with tiles of {side}, {batch} at a time")
        if strength < 1:
            result = cv2.addWeighted(
                result, strength, convert(image, dtype), 1 - strength, 0, result
            )
        devices.synchronise(self._device)
        tile = self._authors_tiles.across.tile if self._authors_tiles else None
        if attempt.mode.startswith("tiled") or attempt.limit:
            tile = attempt.tiling.tile
        return replace(photo, pixels=result).as_dtype(dtype), ImageRecord(
            seconds=time.perf_counter() - started,
            mode=attempt.mode,
            tile=tile,
            is_fallback=attempt.mode != mode or attempt.limit is not None,
            notes=tuple(notes),
        )

    def _is_resized(self, image: Image) -> bool:
        """Whether to resize as the authors do a large image, or as training does a small one."""
        if self.working_size == "native":
            return False
        share = math.prod(size_of(image)) / math.prod(self.working_size)
        if self._resizes_as_authors:
            return share > 1
        return self._enlarges and share < _NOTICEABLY_SMALLER

    def _downscale(self, image: Image, mode: str) -> Image:
        """The image at the working size. The encoder and the depth model see this in every mode."""
        size = self.working_size
        if size == "native":
            size = _MAX_NATIVE_CONTEXT if mode in _FULL_SIZE_MODES else DEFAULT_WORKING_SIZE
        if mode != "resize":
            return downscale_to_area(image, size)
        if self._resizes_as_authors and not self.model.is_trained_here:
            turned = size[::-1] if image.shape[0] > image.shape[1] else size
            return (
                cv2.resize(image, turned, interpolation=cv2.INTER_LANCZOS4)
                .clip(0, full_scale(image.dtype))
                .astype(image.dtype)
            )
        return to_working_size(image, size)

    def _first_tiling(self) -> Tiling:
        tile, overlap = self.settings.tile or MIN_TILE, self.settings.overlap or 0
        free = devices.free_memory(self._device)
        if free is None:
            return Tiling(tile, overlap)
        pixels = free // _BYTES_PER_TILE_PIXEL
        while not self._user_chose_tile and tile**2 > pixels and tile >= 2 * MIN_TILE:
            tile, overlap = tile // 2, overlap // 2
        # Another project's network may mix the tiles of a batch, as BatchNorm in training does.
        most = 1 if self.model.is_foreign else _MAX_BATCH
        return Tiling(tile, overlap, min(max(1, pixels // tile**2), most))

    def _restorer(self, precision: str, on_tile: OnTile) -> Restorer:
        restorer: Restorer = self.model
        if self._authors_tiles:
            restorer = InAuthorsTiles(restorer, self._authors_tiles, on_tile)
        return AutocastRestorer(with_tta(restorer, self.settings.tta), precision)

    def _restore(
        self, scene: _Scene, attempt: _Attempt, dtype: DTypeLike, on_tile: OnTile
    ) -> Image:
        mode, image, downscaled = attempt.mode, scene.image, scene.downscaled
        restorer = scene.view.around(self._restorer(attempt.precision, on_tile))
        network_input = shrink(downscaled, attempt.limit) if attempt.limit else downscaled
        before = to_tensor(network_input, self._device)
        context: Any = restorer.prepare(before, scene.geometry)

        def tiled(pixels: Image, color_map: ColorMap | None, dtype: DTypeLike) -> Image:
            return restore_tiled(
                pixels, restorer, context, color_map, attempt.tiling, self._device, dtype, on_tile
            )

        def kept(before: Image, after: Image) -> Image:
            return keep_in_result(self.settings.keep, before, after, scene.view, scene.alpha)

        if mode == "tiled-plain":
            return kept(image, tiled(image, None, dtype))
        if mode == self._mode == "whole" and not self._authors_tiles:
            _check_main_memory(image, restorer, context, self._device)
        if mode == "whole" and image.shape != downscaled.shape:
            pixels = to_tensor(image, self._device)
            window = pixels.new_tensor([[0, 0, 1, 1]])
            return convert(kept(image, to_image(restorer.restore(pixels, window, context))), dtype)
        after = restorer.restore(before, None, context)
        if mode == "flat":  # Apply only the change in the mean colour.
            before, after = (pixels.mean((2, 3), keepdim=True) for pixels in (before, after))
        elif network_input is not downscaled:  # Memory was short: use tiles at the working size.
            restored = tiled(downscaled, ColorMap.fit(before, after), np.float32)
            before, after = (to_tensor(pixels, self._device) for pixels in (downscaled, restored))
        if mode == "tiled":
            return kept(image, tiled(image, ColorMap.fit(before, after), dtype))
        if self.settings.keep:
            after = to_tensor(kept(to_image(before), to_image(after)), self._device)
        if mode == "whole":
            return convert(to_image(after), dtype)
        if mode == "resize":
            return _enlarge(to_image(after), size_of(image), dtype)
        return apply_to_image(image, ColorMap.fit(before, after), dtype)


def _choose_mode(mode: str, image: Image, downscaled: Image) -> str:
    # Padding and learned maps make a network draw patterns on a featureless image.
    if _is_flat(downscaled if mode in ("guided", "resize") else image):
        return "flat"
    # An image that was not resized is processed in one pass.
    return "whole" if image.shape == downscaled.shape and mode != "tiled-plain" else mode


def _is_flat(image: Image) -> bool:
    """Whether the values vary very little, both absolutely and relative to the brightest one."""
    channels = [image[..., channel] for channel in range(3)]
    variation = max(np.ptp(channel) for channel in channels)
    is_faint = variation <= _FLAT_CONTRAST * image.max()
    return bool(is_faint and variation < _FLAT_RANGE * full_scale(image.dtype))


def _check_main_memory(
    image: Image, restorer: Restorer, context: Any, device: torch.device
) -> None:
    """Raise MemoryError if a trial on one corner shows that the whole image would not fit.

    A GPU raises such an error itself. On a CPU, the system would kill the process instead.
    """
    width, height = size = size_of(image)
    limit = 0.75 * (devices.main_memory() or math.inf)
    if device.type != "cpu" or width * height * _BYTES_PER_TILE_PIXEL < limit:
        return
    corner = Region(slice(0, min(height, _TRIAL_SIDE)), slice(0, min(width, _TRIAL_SIDE)))
    pixels = to_tensor(image[corner.rows, corner.columns], device)
    with PeakTracker() as tracker:
        restorer.restore(pixels, pixels.new_tensor([corner.window(size)]), context)
    if tracker.peak * image.size / pixels.numel() > limit:
        raise MemoryError


def _enlarge(image: Image, size: Size, dtype: DTypeLike) -> Image:
    if size[0] < image.shape[1]:  # The image is smaller than the working size.
        return convert(resize(image, size), dtype)
    large = cv2.resize(image, size, interpolation=cv2.INTER_CUBIC)
    return convert(np.clip(large, 0, 1, out=large), dtype)


def _with_less_memory(attempt: _Attempt, downscaled_side: int, error: BaseException) -> _Attempt:
    """The next attempt after running out of memory.

    First run fewer tiles at a time, then shrink the downscaled image to one tile, then halve that.
    """
    tiling = attempt.tiling
    if tiling.batch > 1:
        return replace(attempt, tiling=replace(tiling, batch=tiling.batch // 2))
    if attempt.limit is None and downscaled_side > tiling.tile:
        return replace(attempt, limit=tiling.tile)
    if tiling.tile < 2 * MIN_TILE:
        raise CandleError(
            f"out of memory even with tiles of {tiling.tile}; free GPU memory, or run on the CPU."
            f"\n{quote_memory_error(error)}"
        ) from error
    return replace(
        attempt, tiling=Tiling(tiling.tile // 2, tiling.overlap // 2), limit=tiling.tile // 2
    )


def _check_array(image: Image) -> None:
    if image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise CandleError(f"expected an H×W×3 RGB array, and got the shape {image.shape}")
    if image.size > 3 * MAX_PIXELS:
        raise CandleError(f"the image is over the limit of {MAX_PIXELS // 10**6} megapixels")
    if image.dtype.kind != "f" and image.dtype not in (np.uint8, np.uint16):
        raise CandleError(f"expected uint8, uint16 or floats, and got {image.dtype}")
    if image.dtype.kind == "f" and not (image.min() >= 0 and image.max() <= 1):
        raise CandleError("a float image must lie between 0 and 1; scale or clip it first")
