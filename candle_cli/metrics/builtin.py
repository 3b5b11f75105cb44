"""The built-in metrics: PSNR, SSIM, LPIPS, FID and colour error."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from candle_cli.imaging.images import Image
from candle_cli.metrics import fidelity
from candle_cli.metrics.metric import Metric
from candle_cli.metrics.protocols import NTIRE, Protocol
from candle_cli.scoring.statistics import frechet_distance


class BuiltIn(Metric):
    def __init__(
        self, protocol: Protocol = NTIRE, weights: Path | None = None, device: str = "auto"
    ) -> None:
        self.protocol, self.weights, self.device = protocol, weights, device


class Psnr(BuiltIn):
    name, title, digits, higher_is_better = "psnr", "PSNR", 3, True
    ceiling = fidelity.MAX_PSNR

    def measure(self, result: Image, gt: Image) -> float:
        return fidelity.psnr(self.protocol.channels(result), self.protocol.channels(gt))


class Ssim(BuiltIn):
    name, title, higher_is_better = "ssim", "SSIM", True

    def __init__(self, protocol: Protocol = NTIRE, *options: Any) -> None:
        super().__init__(protocol, *options)
        self.min_side = fidelity.WINDOW_SIDES[protocol.ssim_window]

    def measure(self, result: Image, gt: Image) -> float:
        a, b = self.protocol.channels(result), self.protocol.channels(gt)
        return fidelity.ssim(a, b, self.protocol.ssim_window)


class ColourError(BuiltIn):
    name, title, digits = "colour", "Colour°", 2
    undefined_when = "every truth is dark"

    def measure(self, result: Image, gt: Image) -> float:
        return fidelity.colour_error(result, gt)

    def summarise(self, values: Sequence[float]) -> float:
        """A dark truth has no colour to miss, and is left out."""
        return super().summarise([value for value in values if not math.isnan(value)])


class _Learned(BuiltIn):
    """A metric with a network. Torch is imported only when it loads."""

    _network: Callable[..., Any] | None = None

    @abstractmethod
    def _network_class(self) -> Callable[..., Callable[..., Any]]: ...

    def load(self) -> None:
        self.network()

    def network(self) -> Callable[..., Any]:
        if self._network is None:
            import torch

            from candle_cli.runtime.devices import choose_device

            # Building a network draws random numbers, which must not move a training run's.
            with torch.random.fork_rng(devices=[]):
                self._network = self._network_class()(self.weights, choose_device(self.device))
        return self._network


class Lpips(_Learned):
    name, title, min_side = "lpips", "LPIPS", 31

    def _network_class(self) -> Callable[..., Callable[..., Any]]:
        from candle_cli.metrics.perceptual import LpipsDistance

        return LpipsDistance

    def measure(self, result: Image, gt: Image) -> float:
        return float(self.network()(result, gt))


class Fid(_Learned):
    name, title, digits, per_image, min_images = "fid", "FID", 3, False, 2

    def _network_class(self) -> Callable[..., Callable[..., Any]]:
        from candle_cli.metrics.perceptual import InceptionFeatures

        return InceptionFeatures

    def measure(self, result: Image, gt: Image) -> Any:
        """A 2×2048 array: the features of the result, and of the truth."""
        return np.stack([self.network()(image) for image in (result, gt)])

    def summarise(self, values: Sequence[Any]) -> float:
        if len(values) < self.min_images:
            return math.nan
        results, gts = np.stack(values, 1)
        return frechet_distance(results, gts)


BUILT_IN: dict[str, type[BuiltIn]] = {
    kind.name: kind for kind in (Psnr, Ssim, Lpips, Fid, ColourError)
}
CHALLENGE_METRICS = ("psnr", "ssim", "lpips", "fid")
