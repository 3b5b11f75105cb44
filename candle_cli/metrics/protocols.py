"""The conventions under which published scores were made."""

from dataclasses import dataclass

import cv2

from candle_cli.imaging.images import Image, Size
from candle_cli.metrics.fidelity import Window


@dataclass(frozen=True)
class Protocol:
    name: str
    ssim_window: Window
    size: Size | None = None

    @property
    def description(self) -> str:
        window = {"gaussian": "11×11 Gaussian", "uniform": "7×7 uniform"}[self.ssim_window]
        size = f"resized to {self.size[0]}×{self.size[1]}" if self.size else "sizes as stored"
        return f"RGB, {window} SSIM, {size}"

    def conform(self, image: Image) -> Image:
        return (
            cv2.resize(image, self.size, interpolation=cv2.INTER_LANCZOS4) if self.size else image
        )


PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("ntire", "gaussian"),
        Protocol("candle", "uniform"),
        Protocol("rln2", "gaussian", (1440, 1080)),
    )
}


@dataclass(frozen=True)
class Metric:
    title: str
    digits: int
    higher_is_better: bool = False

    def show(self, value: float | None, sign: str = "") -> str:
        return "-" if value is None or value != value else f"{value:{sign}.{self.digits}f}"


METRICS = {
    "psnr": Metric("PSNR", 3, higher_is_better=True),
    "ssim": Metric("SSIM", 4, higher_is_better=True),
    "lpips": Metric("LPIPS", 4),
    "fid": Metric("FID", 3),
    "colour": Metric("Colour°", 2),
}
CHALLENGE_METRICS = ("psnr", "ssim", "lpips", "fid")
