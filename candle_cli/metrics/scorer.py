"""Scoring matched pictures under a protocol."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from candle_cli.data.checking import describe
from candle_cli.data.pictures import Picture
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.images import Image
from candle_cli.metrics import fidelity
from candle_cli.metrics.protocols import CHALLENGE_METRICS, METRICS, Protocol
from candle_cli.metrics.statistics import frechet_distance
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress

_LPIPS_MIN_SIDE = 31


@dataclass(frozen=True)
class Scores:
    """A value that could not be computed is NaN."""

    mean: dict[str, float]
    images: dict[str, list[float]]
    """For each metric but FID, a value for each image."""


class Scorer:
    """A metric that was asked for by name and cannot be computed is an error. One that came by
    default is left out, with its reason in `omitted`.
    """

    def __init__(
        self,
        protocol: Protocol,
        metrics: Sequence[str] | None = None,
        weights: Path | None = None,
        device: str = "auto",
    ) -> None:
        self.protocol, self._weights, self._device = protocol, weights, device
        self._required = metrics is not None
        self.metrics = [name for name in METRICS if name in (metrics or CHALLENGE_METRICS)]
        self.omitted: dict[str, str] = {}
        self._networks: dict[str, Any] = {}
        self._smallest = {
            "ssim": fidelity.WINDOW_SIDES[protocol.ssim_window],
            "lpips": _LPIPS_MIN_SIDE,
        }
        self._truth_features: dict[Path, Any] = {}

    def check(self, pictures: Sequence[Picture], truths: Sequence[Picture]) -> None:
        """Find what would fail, from the headers alone."""
        sizes = [
            (picture, picture.header().size, truth.header().size)
            for picture, truth in zip(pictures, truths, strict=True)
        ]
        if len(pictures) < 2:
            self._omit("fid", "it needs at least 2 images")
        if self.protocol.size:
            return
        if odd := [
            f"{picture.path} is {describe(own)}, not {describe(due)}"
            for picture, own, due in sizes
            if own != due
        ]:
            raise CandleError(
                f"the size differs from the truth's in {counted(len(odd), 'image')}: "
                f"{name_some(odd, 3)}. Only --protocol rln2 resizes"
            )
        for name, side in self._smallest.items():
            if small := [picture.name for picture, size, _ in sizes if min(size) < side]:
                self._omit(
                    name, f"it needs {side} px a side, which is more than {name_some(small, 3)} has"
                )

    def load_networks(self) -> None:
        if not self._wanted_networks():
            return
        # Imported here: PSNR and SSIM must not wait for torch.
        from candle_cli.metrics.networks import MissingWeightsError
        from candle_cli.metrics.perceptual import InceptionFeatures, Lpips
        from candle_cli.runtime.devices import choose_device

        for name in self._wanted_networks():
            try:
                build = Lpips if name == "lpips" else InceptionFeatures
                self._networks[name] = build(self._weights, choose_device(self._device))
            except MissingWeightsError as error:
                self._omit(name, str(error))

    def _wanted_networks(self) -> list[str]:
        return [
            name
            for name in self.metrics
            if name == "lpips" or (name == "fid" and name not in self.omitted)
        ]

    def _omit(self, name: str, reason: str) -> None:
        if name in self.metrics:
            if self._required:
                raise CandleError(f"cannot compute {name}: {reason}")
            self.omitted[name] = reason

    def score(
        self, pictures: Sequence[Picture], truths: Sequence[Picture], progress: Progress = SILENT
    ) -> Scores:
        def decode(pair: tuple[Picture, Picture]) -> tuple[Image, ...]:
            return tuple(map_ahead(lambda picture: self.protocol.conform(picture.read()), pair, 2))

        images: dict[str, list[float]] = {name: [] for name in self.metrics if name != "fid"}
        inception, features = self._networks.get("fid"), []
        decoded = map_ahead(decode, zip(pictures, truths, strict=True), workers=1)
        for (image, target), truth in zip(
            progress.track("scoring", decoded, len(truths)), truths, strict=True
        ):
            for name, values in images.items():
                values.append(self._measure(name, image, target))
            if inception:
                features.append(inception(image))
                if truth.path not in self._truth_features:
                    self._truth_features[truth.path] = inception(target)
        mean = {name: _mean(name, images.get(name, [math.nan])) for name in self.metrics}
        if inception:
            mean["fid"] = frechet_distance(
                features, [self._truth_features[truth.path] for truth in truths]
            )
        if math.isnan(mean.get("colour", 0)):
            self._omit("colour", "every truth is dark")
        return Scores(mean, images)

    def _measure(self, name: str, image: Image, truth: Image) -> float:
        if min(truth.shape[:2]) < self._smallest.get(name, 1):
            return math.nan
        if name == "lpips":
            return self._networks[name](image, truth) if name in self._networks else math.nan
        if name == "ssim":
            return fidelity.ssim(image, truth, self.protocol.ssim_window)
        return (fidelity.psnr if name == "psnr" else fidelity.colour_error)(image, truth)


def _mean(name: str, values: list[float]) -> float:
    """No image is dropped from a mean, except that a dark truth has no colour to miss."""
    if name == "colour":
        values = [value for value in values if not math.isnan(value)] or values
    return sum(values) / len(values)
