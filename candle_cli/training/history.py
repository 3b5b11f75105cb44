"""The rows of a run's metrics table."""

import math
from collections.abc import Sequence
from typing import Any

from candle_cli.metrics.metric import Metric

Row = dict[str, Any]

_FIRST_COLUMNS = (
    *("step", "stage", "samples", "rate", "loss", "skipped"),
    *("psnr", "ssim", "colour", "count"),
)


def columns(history: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys([*_FIRST_COLUMNS, *(key for row in history for key in row)]))


def validated(history: Sequence[Row]) -> list[Row]:
    return [row for row in history if "psnr" in row]


def ranked(history: Sequence[Row], metric: Metric) -> list[Row]:
    """The validations, best first. Of equals, the earlier; of those with no value, the later."""
    sign = -1 if metric.higher_is_better else 1

    def place(row: Row) -> tuple[bool, float]:
        value = row.get(metric.name, math.nan)
        return (True, -row["step"]) if math.isnan(value) else (False, sign * value)

    return sorted(validated(history), key=place)
