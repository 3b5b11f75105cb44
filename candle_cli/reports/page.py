"""The score report: one HTML file that needs nothing beside it."""

import base64
import math
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from candle_cli.imaging.colour import brightness
from candle_cli.imaging.images import Image, encode, resize, shrink, size_of, to_float
from candle_cli.imaging.sheets import heat_map
from candle_cli.metrics.evaluation import Evaluation
from candle_cli.metrics.protocols import METRICS
from candle_cli.reports.plots import as_png, new_figure
from candle_cli.runtime.files import write_text

WORST_SHOWN = 8
ERROR_SCALE = 0.25
"""The error that an error map shows as its brightest colour."""
ROLES = {"inputs": "Input", "prediction": "Result", "against": "Other run"}
_COLOURS = {"inputs": "#9aa0a6", "prediction": "#d9730d", "against": "#2f6fb3"}


def write_report(path: Path, evaluation: Evaluation, placing: str | None = None) -> None:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("candle_cli.reports", "."), autoescape=True
    )
    scores = evaluation.prediction.scores.images
    measured = [name for name, values in scores.items() if not np.isnan(values).all()]
    page = pages.get_template("report.html").render(
        evaluation=evaluation,
        names=evaluation.names,
        metrics=METRICS,
        roles={role: title for role, title in ROLES.items() if role in evaluation.runs},
        measured=measured,
        placing=placing,
        distributions=_distributions(evaluation, measured) if measured else None,
        worst=[_case(evaluation, index) for index in _worst(evaluation, measured)],
        error_scale=round(255 * ERROR_SCALE),
    )
    write_text(path, page)


def _data_url(kind: str, data: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(data).decode()}"


def _distributions(evaluation: Evaluation, measured: list[str]) -> str:
    figure, axes = new_figure(len(measured), 2.6)
    for axis, name in zip(axes, measured, strict=True):
        values = {
            role: list(filter(math.isfinite, run.scores.images[name]))
            for role, run in evaluation.runs.items()
        }
        bins = np.histogram_bin_edges(np.round(np.concatenate(list(values.values())), 6), 16)
        for role, finite in values.items():
            axis.hist(np.round(finite, 6), bins, color=_COLOURS[role], alpha=0.6, label=ROLES[role])
        axis.set(xlabel=METRICS[name].title, ylabel="images")
        axis.yaxis.get_major_locator().set_params(integer=True)
    axes[0].legend(frameon=False)
    return _data_url("png", as_png(figure))


def _worst(evaluation: Evaluation, measured: list[str]) -> list[int]:
    if not measured:
        return []
    values = np.array(evaluation.prediction.scores.images[measured[0]])
    return np.argsort(values if METRICS[measured[0]].higher_is_better else -values)[
        :WORST_SHOWN
    ].tolist()


def _case(evaluation: Evaluation, index: int) -> dict[str, Any]:
    truth = shrink(evaluation.truths[index].read(), 720)
    images: dict[str, Image] = {
        role: resize(run.pictures[index].read(), size_of(truth))
        for role, run in evaluation.runs.items()
    }
    error = brightness(np.abs(to_float(images["prediction"]) - to_float(truth)))
    images |= {"truth": truth, "error": heat_map(error / ERROR_SCALE)}
    urls = {
        role: _data_url("jpeg", encode(to_float(image), ".jpg", quality=85))
        for role, image in images.items()
    }
    return {"index": index, **urls}
