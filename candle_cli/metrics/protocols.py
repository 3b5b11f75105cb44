"""Scoring protocols: the SSIM window, image size and channels that published scores use."""

from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import cv2
import numpy as np
import PIL.Image

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, full_scale, size_of, to_float
from candle_cli.imaging.color import luma
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.sizes import Size, format_size
from candle_cli.metrics.fidelity import Window

_WINDOW_NAMES = {"gaussian": "11×11 Gaussian", "uniform": "7×7 uniform", "volume": "MATLAB's 3-D"}


@dataclass(frozen=True)
class Protocol:
    name: str
    ssim_window: Window
    size: Size | None = None
    resampling: Literal["Lanczos", "bicubic"] | None = None
    """How images are resized to `size`: OpenCV's Lanczos, or Pillow's antialiased bicubic."""
    resizes_inputs: bool = False
    """If True, a model gets its input at `size`. Otherwise, only its result is resized."""
    luma: bool = False
    """If True, PSNR and SSIM use only the Y channel of YCbCr."""
    crop_border: int = 0
    """How many pixels are cropped from each side, after any resizing, for all metrics."""
    gt_mean: bool = False
    """If True, each result is scaled to the mean luma of its ground truth, for all metrics."""

    @property
    def description(self) -> str:
        channels = "PSNR and SSIM on luma (BT.601 Y)" if self.luma else "RGB"
        size = f"resized to {format_size(self.size)}" if self.size else "sizes as stored"
        size += " (bicubic)" if self.resampling == "bicubic" else ""
        parts = [channels, f"{_WINDOW_NAMES[self.ssim_window]} SSIM", size]
        parts += [f"{self.crop_border} px cropped from each border"] if self.crop_border else []
        parts += ["GT-mean: brightness matched to the ground truth"] if self.gt_mean else []
        return ", ".join(parts)

    @property
    def label(self) -> str:
        """The name with its options, for a cell of a CSV file: `ntire+luma+crop4`."""
        options = {
            "luma": self.luma,
            f"crop{self.crop_border}": self.crop_border,
            "gt-mean": self.gt_mean,
        }
        return "+".join([self.name, *(option for option, is_on in options.items() if is_on)])

    def document(self) -> dict[str, Any]:
        return asdict(self) | {"description": self.description}

    def scored_size(self, size: Size) -> Size:
        """The size of an image after resizing and cropping."""
        width, height = self.size or size
        if 2 * self.crop_border >= min(width, height):
            raise CandleError(
                f"a border of {self.crop_border} px leaves nothing of a {width}×{height} image"
            )
        return width - 2 * self.crop_border, height - 2 * self.crop_border

    def prepare_pair(self, result: Image, gt: Image) -> tuple[Image, Image]:
        """The two images as the metrics get them."""
        result, gt = (self._crop(self._resize(image)) for image in (result, gt))
        return _match_mean_luma(result, gt) if self.gt_mean else result, gt

    def prepare_input(self, photo: Photo) -> Photo:
        """The photo as a model gets it."""
        if not self.resizes_inputs:
            return photo
        alpha = None if photo.alpha is None else self._resize(photo.alpha)
        return replace(photo, pixels=self._resize(photo.pixels), alpha=alpha)

    def prepare_mask(self, mask: Image) -> Image:
        """Where the shadow is, as booleans of the scored size. `mask` is H×W, from 0 to 1."""
        if self.resampling == "bicubic":  # The papers' scripts count every pixel that is not 0.
            return self._crop(self._resize(convert(mask, np.uint8))) > 0
        if self.size:
            mask = np.array(
                PIL.Image.fromarray(mask).resize(self.size, PIL.Image.Resampling.NEAREST)
            )
        return self._crop(mask) > 0.5

    def _resize(self, image: Image) -> Image:
        if not self.size:
            return image
        if self.resampling == "bicubic":
            return _resize_bicubic(image, self.size)
        return cv2.resize(image, self.size, interpolation=cv2.INTER_LANCZOS4)

    def _crop(self, image: Image) -> Image:
        width, height = self.scored_size(size_of(image))
        return image[self.crop_border :, self.crop_border :][:height, :width]

    def channels(self, image: Image) -> Image:
        return luma(image) if self.luma else image


def _resize_bicubic(image: Image, size: Size) -> Image:
    def resize(pixels: Image) -> Image:
        return np.array(PIL.Image.fromarray(pixels).resize(size, PIL.Image.Resampling.BICUBIC))

    if image.dtype == np.uint8:
        return resize(image)
    # Pillow has no RGB mode of more than 8 bits, so each channel is resized as floats.
    channels = [resize(to_float(image[..., channel])) for channel in range(3)]
    return convert(np.stack(channels, 2).clip(0, 1), image.dtype)


def _match_mean_luma(result: Image, gt: Image) -> Image:
    """Scale the result to the ground truth's mean luma, and clip it. Black stays black."""
    own, wanted = (
        float(np.dot(cv2.mean(image)[:3], (0.299, 0.587, 0.114))) / full_scale(image.dtype)
        for image in (result, gt)
    )
    if own in (0, wanted):
        return result
    scaled = np.multiply(result, wanted / own / full_scale(result.dtype), dtype=np.float32)
    return np.minimum(scaled, 1, out=scaled)


NTIRE = Protocol("ntire", "gaussian")
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        NTIRE,
        Protocol("candle", "uniform"),
        Protocol("rln2", "gaussian", (1440, 1080), "Lanczos", resizes_inputs=True),
        Protocol("shadow", "volume", (256, 256), "bicubic"),
    )
}
