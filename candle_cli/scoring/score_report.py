"""The HTML page of `candle score --report`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from candle_cli.imaging.arrays import Image, resize, shrink, size_of, to_float
from candle_cli.imaging.color import brightness
from candle_cli.imaging.sheets import heat_map
from candle_cli.metrics.metric import Metric
from candle_cli.reports.pages import data_url, jpeg_url, write_page
from candle_cli.reports.plots import as_png, literal, new_figure
from candle_cli.scoring.leaderboard import describe_placing
from candle_cli.scoring.statistics import PairedDifference

if TYPE_CHECKING:
    from candle_cli.scoring.score import ScoreSheet

WORST_SHOWN = 8
ERROR_SCALE = 0.25
"""The error that an error map shows as its brightest colour."""
_COLOURS = {"inputs": "#9aa0a6", "prediction": "#d9730d"}
_OTHER_COLOURS = ("#2f6fb3", "#2a9d6f", "#8a4fb3", "#b3372f")


def write_score_report(path: Path, sheet: "ScoreSheet") -> None:
    scores = sheet.prediction.scores.images
    measured = [name for name, values in scores.items() if not np.isnan(values).all()]
    ranked = _worst_first(sheet, measured[0]) if measured else []
    featured = _featured(ranked or list(range(len(sheet.gts))), is_ranked=bool(ranked))
    worst = [index for index in ranked[:WORST_SHOWN] if index not in featured]
    write_page(
        path,
        "score.html",
        sheet=sheet,
        names=sheet.names,
        metrics=sheet.metrics,
        roles=_role_titles(sheet),
        measured=measured,
        placing=describe_placing(sheet.placing) if sheet.placing else None,
        comparisons={
            role: {
                name: _comparison_row(sheet.metrics[name], gap) for name, gap in each.gaps.items()
            }
            for role, each in sheet.comparisons.items()
        },
        distributions=_histograms(sheet, measured) if measured else None,
        featured=[_case(sheet, index, title) for index, title in featured.items()],
        worst=[_case(sheet, index, "") for index in worst],
        error_scale=round(255 * ERROR_SCALE),
    )


def _role_titles(sheet: "ScoreSheet") -> dict[str, str]:
    others = [role for role in sheet.runs if role.startswith("against")]
    titles = {"inputs": "Input"} if "inputs" in sheet.runs else {}
    titles["prediction"] = "Result"
    return titles | {
        role: f"Other run {number}" if len(others) > 1 else "Other run"
        for number, role in enumerate(others, 1)
    }


def _worst_first(sheet: "ScoreSheet", name: str) -> list[int]:
    values = np.array(sheet.prediction.scores.images[name])
    order = np.argsort(values if sheet.metrics[name].higher_is_better else -values)
    return [index for index in order.tolist() if not np.isnan(values[index])]


def _featured(ranked: list[int], *, is_ranked: bool) -> dict[int, str]:
    """The images at the top of the page, with their titles. The typical one is the median."""
    middle = {ranked[len(ranked) // 2]: "Typical"}
    if not is_ranked or len(ranked) == 1:
        return {ranked[0]: ""}
    return {ranked[-1]: "Best"} | (middle if len(ranked) > 2 else {}) | {ranked[0]: "Worst"}


def _comparison_row(metric: Metric, gap: PairedDifference) -> dict[str, Any]:
    better, worse = gap.wins_and_losses(metric)
    return {"gap": gap, "better": better, "worse": worse, "verdict": gap.verdict}


def _histograms(sheet: "ScoreSheet", measured: list[str]) -> str:
    """One histogram for each metric, as a data URL."""
    figure, axes = new_figure(len(measured), 2.6)
    titles = _role_titles(sheet)
    colours = _COLOURS | {
        role: _OTHER_COLOURS[number % len(_OTHER_COLOURS)]
        for number, role in enumerate(role for role in titles if role not in _COLOURS)
    }
    for axis, name in zip(axes, measured, strict=True):
        values = {
            role: np.round(list(filter(math.isfinite, run.scores.images[name])), 6)
            for role, run in sheet.runs.items()
        }
        bins = np.histogram_bin_edges(np.concatenate(list(values.values())), 16)
        for role, title in titles.items():
            style = {"alpha": 0.6} if role in _COLOURS else {"histtype": "step", "linewidth": 1.5}
            axis.hist(values[role], bins, color=colours[role], label=title, **style)
        axis.set(xlabel=literal(sheet.metrics[name].title), ylabel="images")
        axis.yaxis.get_major_locator().set_params(integer=True)
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper", frameon=False)
    return data_url("png", as_png(figure))


def _case(sheet: "ScoreSheet", index: int, title: str) -> dict[str, Any]:
    """Thumbnails of one image from every run, with its ground truth and its error map."""
    gt = shrink(sheet.gts[index].read(), 720)
    images: dict[str, Image] = {
        role: resize(run.images[index].read(), size_of(gt)) for role, run in sheet.runs.items()
    }
    error = brightness(np.abs(to_float(images["prediction"]) - to_float(gt)))
    images |= {"gt": gt, "error": heat_map(error / ERROR_SCALE)}
    urls = {role: jpeg_url(image) for role, image in images.items()}
    return {"index": index, "title": title, "size": size_of(gt), "urls": urls}
