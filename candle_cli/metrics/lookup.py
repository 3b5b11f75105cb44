"""The built-in metrics, and how a name or a user's function becomes a `Metric`."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, to_float
from candle_cli.metrics import fidelity
from candle_cli.metrics.metric import Metric
from candle_cli.metrics.protocols import NTIRE, Protocol
from candle_cli.runtime.user_code import (
    code_hashes,
    import_object,
    is_reference,
    split_reference,
    user_code_errors,
)
from candle_cli.storage.hashing import joined_hashes

MetricLike: TypeAlias = str | Metric | Callable[[Image, Image], Any]


@dataclass(eq=False)
class BuiltIn(Metric):
    protocol: Protocol = NTIRE
    weights: Path | None = None
    """The folder of the LPIPS and FID networks, which run on `device`."""
    device: str = "auto"


class Psnr(BuiltIn):
    name, title, digits, higher_is_better = "psnr", "PSNR", 3, True
    ceiling = fidelity.MAX_PSNR
    masking = "zero"

    def measure(self, result: Image, gt: Image) -> float:
        return fidelity.psnr(self.protocol.channels(result), self.protocol.channels(gt))


class Ssim(BuiltIn):
    name, title, higher_is_better = "ssim", "SSIM", True
    masking = "zero"

    def __init__(self, protocol: Protocol = NTIRE, **options: Any) -> None:
        super().__init__(protocol, **options)
        self.min_side = fidelity.WINDOW_SIDES[protocol.ssim_window]

    def measure(self, result: Image, gt: Image) -> float:
        a, b = self.protocol.channels(result), self.protocol.channels(gt)
        return fidelity.ssim(a, b, self.protocol.ssim_window)


class ColourError(BuiltIn):
    name, title, digits = "colour", "Colour°", 2
    undefined_when = "every ground truth image is dark"
    skips_nan = True
    masking = "select"

    def measure(self, result: Image, gt: Image) -> float:
        return fidelity.colour_error(result, gt)


class LabMae(BuiltIn):
    """Papers on shadow removal call this RMSE."""

    name, title, digits = "lab-mae", "LAB MAE", 2
    masking = "select"

    def measure(self, result: Image, gt: Image) -> float:
        return fidelity.lab_mae(result, gt)


class _NetworkMetric(BuiltIn):
    """A metric that runs a network. Torch is imported only when the network is loaded."""

    network_name: str

    @cached_property
    def network(self) -> Callable[..., Any]:
        from candle_cli.metrics.perceptual import load_network

        return load_network(self.network_name, self.weights, self.device)

    def load(self) -> None:
        _ = self.network

    def definition(self) -> object:
        from candle_cli.metrics.perceptual import find_metric_weights

        return joined_hashes(find_metric_weights(self.network_name, self.weights))


class Lpips(_NetworkMetric):
    name, title, min_side, network_name = "lpips", "LPIPS", 31, "alexnet"

    def measure(self, result: Image, gt: Image) -> float:
        return float(self.network(result, gt))


class Fid(_NetworkMetric):
    name, title, digits, per_image, min_images = "fid", "FID", 3, False, 2
    network_name = "inception"

    def measure(self, result: Image, gt: Image) -> Any:
        """A 2×2048 array: the features of the result, and of the ground truth."""
        return np.stack([self.network(image) for image in (result, gt)])

    def summarise(self, values: Sequence[Any]) -> float:
        if len(values) < self.min_images:
            return math.nan
        from candle_cli.metrics.perceptual import frechet_distance

        results, gts = np.stack(values, 1)
        return frechet_distance(results, gts)


BUILT_IN: dict[str, type[BuiltIn]] = {
    kind.name: kind for kind in (Psnr, Ssim, Lpips, Fid, ColourError, LabMae)
}
CHALLENGE_METRICS = ("psnr", "ssim", "lpips", "fid")

_RESERVED_NAMES = {*BUILT_IN, "name", "scene", "protocol", "gt", "notes", "count"}
"""These are already JSON keys or CSV columns. A user's metric called `psnr` becomes `own_psnr`."""


class FunctionMetric(Metric):
    """A user's `function(result, gt)`, which takes H×W×3 float32 RGB arrays from 0 to 1.

    Lower is better, unless the function has the attribute `higher_is_better = True`.
    """

    def __init__(
        self, function: Callable[[Image, Image], Any], name: str, reference: str = ""
    ) -> None:
        self.function, self._reference = function, reference
        self.name = self.title = f"own_{name}" if name in _RESERVED_NAMES else name
        self.higher_is_better = bool(getattr(function, "higher_is_better", False))

    def definition(self) -> object:
        return [self._reference, code_hashes(filter(None, [self._reference]))]

    def measure(self, result: Image, gt: Image) -> float:
        # Pass copies, so that a function that works in place cannot affect the next metric.
        a, b = (x.copy() if x.dtype == np.float32 else to_float(x) for x in (result, gt))
        with user_code_errors(f"the metric {self.name} failed"):
            value = self.function(a, b)
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise CandleError(
                f"the metric {self.name} must return one number, not {type(value).__name__}{shape}"
            ) from error


def canonical_name(name: str) -> str:
    """`PSNR` becomes `psnr`, and `color` becomes `colour`. A FILE.py:NAME is returned as it is."""
    if is_reference(name):
        return name
    spelled = name.lower().replace("color", "colour").replace("_", "-")
    if spelled not in BUILT_IN:
        raise CandleError(
            f"{name} is not a metric; choose from {', '.join(BUILT_IN)}, or name your own "
            "function as FILE.py:NAME"
        )
    return spelled


def split_names(text: str) -> list[str]:
    """Split a list such as `psnr,ssim`. Spaces also separate names, except in a file's path."""
    parts = (part.strip() for part in text.split(","))
    names = [name for part in parts for name in ([part] if is_reference(part) else part.split())]
    return [canonical_name(name) for name in names]


def find_metric(wanted: MetricLike, **options: Any) -> Metric:
    """`options` are the fields of `BuiltIn`."""
    if isinstance(wanted, Metric):
        return wanted
    if not isinstance(wanted, str):
        return FunctionMetric(wanted, getattr(wanted, "__name__", type(wanted).__name__))
    if not is_reference(wanted):
        return BUILT_IN[canonical_name(wanted)](**options)
    found, name = import_object(wanted), split_reference(wanted)[1]
    if isinstance(found, type):
        with user_code_errors(f"cannot create {wanted}"):
            found = found()
    return FunctionMetric(found, name, wanted)


def find_metrics(wanted: Iterable[MetricLike], **options: Any) -> dict[str, Metric]:
    """The metrics by name: first the built-in ones in their usual order, then the user's."""
    found: dict[str, Metric] = {}
    for item in dict.fromkeys(canonical_name(w) if isinstance(w, str) else w for w in wanted):
        metric = find_metric(item, **options)
        if found.setdefault(metric.name, metric) is not metric:
            raise CandleError(f"two metrics are called {metric.name}; rename one")
    return {name: found[name] for name in (*BUILT_IN, *found) if name in found}
