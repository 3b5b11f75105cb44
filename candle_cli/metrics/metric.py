"""The base class of all metrics. `score`, `evaluate` and validation in training all use it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image


class UnavailableError(CandleError):
    """A metric cannot be computed, for example because its weights cannot be downloaded."""


class Metric(ABC):
    """Compares a result with its ground truth.

    Call a metric on two H×W×3 RGB arrays of the same size (uint8, uint16, or float32 from 0 to 1).
    `summarise` then turns the values of all pairs into one score. Creating a metric is cheap, and
    does not import torch.
    """

    name: str
    """The key in JSON, tables and logs."""
    title: str
    digits = 4
    higher_is_better = False
    per_image = True
    """If False, a call returns features, and only `summarise` gives a number."""
    min_side = 1
    min_images = 1
    ceiling = math.inf
    """Validation clamps each value to this, so that one infinite value cannot decide the mean."""
    undefined_when = "it gave NaN"
    """The reason that the user is given when the score is NaN."""
    skips_nan = False
    """Whether a pair may have no value, and is then left out of the mean."""
    masking: Literal["zero", "select"] | None = None
    """How to score one region: set the other pixels to zero, or select the region's pixels.
    If it is None, the metric is computed for whole images only."""
    region = ""
    """`shadow` or `non-shadow` if the metric scores one region of a mask."""

    def load(self) -> None:  # noqa: B027
        """Load any weights before long work starts. Raises `UnavailableError`."""

    def definition(self) -> object:
        """The hashes of the weights or the user's code that decide its values, for a cache."""
        return None

    @abstractmethod
    def measure(self, result: Image, gt: Image) -> Any:
        """The value of one pair, whose height and width are at least `min_side`."""

    def __call__(self, result: Image, gt: Image) -> Any:
        """The value of one pair, or NaN if the images are too small."""
        if result.shape != gt.shape:
            raise CandleError(f"cannot compare arrays of shapes {result.shape} and {gt.shape}")
        return self.measure(result, gt) if min(gt.shape[:2]) >= self.min_side else math.nan

    def summarise(self, values: Sequence[Any]) -> float:
        """The mean over all pairs. Unless `skips_nan`, one NaN makes the mean NaN."""
        values = [value for value in values if not (self.skips_nan and math.isnan(value))]
        return sum(values) / len(values) if len(values) else math.nan

    def is_better(self, value: float, other: float) -> bool:
        """Any number is better than NaN."""
        if math.isnan(other):
            return not math.isnan(value)
        return value > other if self.higher_is_better else value < other

    def show(self, value: float | None, sign: str = "") -> str:
        return "-" if value is None or math.isnan(value) else f"{value:{sign}.{self.digits}f}"
