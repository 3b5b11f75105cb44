"""Scoring protocols: the SSIM window, image size and channels that published scores use."""

from dataclasses import asdict, dataclass, replace
from typing import Any

import cv2

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.color import luma
from candle_cli.imaging.sizes import Size
from candle_cli.metrics.fidelity import Window


@dataclass(frozen=True)
class Protocol:
    name: str
    ssim_window: Window
    size: Size | None = None
    luma: bool = False
    """If True, PSNR and SSIM use only the Y channel of YCbCr."""
    crop_border: int = 0
    """How many pixels are cropped from each side, after any resizing, for all metrics."""

    @property
    def description(self) -> str:
        channels = "PSNR and SSIM on luma (BT.601 Y)" if self.luma else "RGB"
        window = {"gaussian": "11×11 Gaussian", "uniform": "7×7 uniform"}[self.ssim_window]
        size = f"resized to {self.size[0]}×{self.size[1]}" if self.size else "sizes as stored"
        border = f", {self.crop_border} px cropped from each border" if self.crop_border else ""
        return f"{channels}, {window} SSIM, {size}{border}"

    def document(self) -> dict[str, Any]:
        return asdict(self) | {"description": self.description}

    def scored_size(self, size: Size) -> Size:
        """The size of an image after `resize_and_crop`."""
        width, height = self.size or size
        if 2 * self.crop_border >= min(width, height):
            raise CandleError(
                f"a border of {self.crop_border} px leaves nothing of a {width}×{height} image"
            )
        return width - 2 * self.crop_border, height - 2 * self.crop_border

    def resize_and_crop(self, image: Image) -> Image:
        width, height = self.scored_size((image.shape[1], image.shape[0]))
        if self.size:
            image = cv2.resize(image, self.size, interpolation=cv2.INTER_LANCZOS4)
        return image[self.crop_border :, self.crop_border :][:height, :width]

    def channels(self, image: Image) -> Image:
        return luma(image) if self.luma else image


NTIRE = Protocol("ntire", "gaussian")
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        NTIRE,
        Protocol("candle", "uniform"),
        Protocol("rln2", "gaussian", (1440, 1080)),
    )
}


def find_protocol(name: str = "ntire", *, luma: bool = False, crop_border: int = 0) -> Protocol:
    if name not in PROTOCOLS:
        raise CandleError(f"{name} is not a protocol; choose from {', '.join(PROTOCOLS)}")
    if crop_border < 0:
        raise CandleError(f"a border cannot be {crop_border} px wide")
    return replace(PROTOCOLS[name], luma=luma, crop_border=crop_border)
