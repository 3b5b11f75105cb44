"""Finding a metric by its built-in name, or in the user's code."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.images import Image, to_float
from candle_cli.metrics.builtin import BUILT_IN
from candle_cli.metrics.metric import Metric
from candle_cli.metrics.protocols import NTIRE, Protocol
from candle_cli.runtime.user_code import blaming, import_object, is_reference, split_reference

MetricLike: TypeAlias = str | Metric | Callable[[Image, Image], Any]

_TAKEN = {*BUILT_IN, "name", "scene", "protocol", "truth", "count"}
"""Keys that stand beside a metric's in tables and in JSON."""


class FunctionMetric(Metric):
    """A user's function of the result and the truth, as H×W×3 float32 RGB arrays from 0 to 1.

    Lower is better, unless the function has the attribute `higher_is_better = True`.
    """

    def __init__(self, function: Callable[[Image, Image], Any], name: str) -> None:
        self.function, self.name, self.title = function, name, name
        self.higher_is_better = bool(getattr(function, "higher_is_better", False))

    def measure(self, result: Image, gt: Image) -> float:
        # Copies, so that a function that works in place cannot change the next metric's value.
        a, b = (x.copy() if x.dtype == np.float32 else to_float(x) for x in (result, gt))
        with blaming(f"the metric {self.name} failed"):
            value = self.function(a, b)
        try:
            return float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError) as error:
            shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
            raise CandleError(
                f"the metric {self.name} must return one number, not {type(value).__name__}{shape}"
            ) from error


def canonical_name(name: str) -> str:
    """A built-in name in its one spelling, or a reference unchanged. Imports nothing."""
    if is_reference(name):
        return name
    spelled = name.lower().replace("color", "colour")
    if spelled not in BUILT_IN:
        raise CandleError(
            f"{name} is no metric; choose from {', '.join(BUILT_IN)}, or name your own function "
            "as FILE.py:NAME"
        )
    return spelled


def split_names(text: str) -> list[str]:
    """The names of a list such as `psnr,ssim`. Spaces separate too, except in a file's path."""
    parts = (part.strip() for part in text.split(","))
    names = [name for part in parts for name in ([part] if is_reference(part) else part.split())]
    return [canonical_name(name) for name in names]


def find_metric(
    wanted: MetricLike,
    *,
    protocol: Protocol = NTIRE,
    weights: Path | None = None,
    device: str = "auto",
) -> Metric:
    """`weights` is the folder that holds LPIPS's and FID's networks, and `device` runs them."""
    if isinstance(wanted, Metric):
        return wanted
    if not isinstance(wanted, str):
        name = getattr(wanted, "__name__", type(wanted).__name__)
        return FunctionMetric(wanted, f"own_{name}" if name in _TAKEN else name)
    if not is_reference(wanted):
        return BUILT_IN[canonical_name(wanted)](protocol, weights, device)
    found, name = import_object(wanted), split_reference(wanted)[1]
    if isinstance(found, type):
        with blaming(f"cannot make {wanted}"):
            found = found()
    return FunctionMetric(found, f"own_{name}" if name in _TAKEN else name)


def find_metrics(wanted: Iterable[MetricLike], **options: Any) -> dict[str, Metric]:
    """By name: the built-in ones in their usual order, then the user's."""
    found: dict[str, Metric] = {}
    for item in dict.fromkeys(canonical_name(w) if isinstance(w, str) else w for w in wanted):
        metric = find_metric(item, **options)
        if found.setdefault(metric.name, metric) is not metric:
            raise CandleError(f"two metrics are called {metric.name}; rename one")
    return {name: found[name] for name in (*BUILT_IN, *found) if name in found}
