"""The Metric contract, which scoring, validation and ranking share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from candle_cli.errors import CandleError
from candle_cli.imaging.images import Image


class UnavailableError(CandleError):
    """A metric cannot be computed here, such as when its weights cannot be had."""


class Metric(ABC):
    """A measure of results against their truths.

    Making a metric is cheap, and imports no torch. Call it on two H×W×3 RGB arrays of one size
    (uint8, uint16, or float32 from 0 to 1), and give the values of a set to `summarise`.
    """

    name: str
    """Its key in JSON, tables and logs."""
    title: str
    digits = 4
    higher_is_better = False
    per_image = True
    """If False, a call returns features, and only `summarise` gives a number."""
    min_side = 1
    min_images = 1
    ceiling = math.inf
    """A cap on each value when choosing between models, where one infinity would decide."""
    undefined_when = "it gave NaN"
    """Why a set may have no value."""

    def load(self) -> None:  # noqa: B027
        """Fetch weights now, to fail before any long work. Raises `UnavailableError`."""

    @abstractmethod
    def measure(self, result: Image, gt: Image) -> Any:
        """One pair's value. Both sides of the images are at least `min_side`."""

    def __call__(self, result: Image, gt: Image) -> Any:
        """One pair's value, or NaN if the images are too small."""
        if result.shape != gt.shape:
            raise CandleError(f"cannot compare arrays of shapes {result.shape} and {gt.shape}")
        return self.measure(result, gt) if min(gt.shape[:2]) >= self.min_side else math.nan

    def summarise(self, values: Sequence[Any]) -> float:
        """A set's value. No image is dropped from the mean, so one NaN makes it NaN."""
        return sum(values) / len(values) if len(values) else math.nan

    def is_better(self, value: float, other: float) -> bool:
        """Any number is better than NaN."""
        if math.isnan(other):
            return not math.isnan(value)
        return value > other if self.higher_is_better else value < other

    def show(self, value: float | None, sign: str = "") -> str:
        return "-" if value is None or math.isnan(value) else f"{value:{sign}.{self.digits}f}"
