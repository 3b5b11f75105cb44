"""The HTML page of `candle score --report`."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from candle_cli.errors import counted
from candle_cli.imaging.arrays import resize, shrink, size_of, to_float
from candle_cli.imaging.color import brightness
from candle_cli.imaging.sheets import heat_map
from candle_cli.metrics.metric import Metric
from candle_cli.reports.pages import data_url, jpeg_url
from candle_cli.reports.plots import as_png, literal, new_figure
from candle_cli.reports.viewer import Column, Version, Viewer
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.scoring.leaderboard import describe_placing
from candle_cli.scoring.scorer import Scores
from candle_cli.scoring.statistics import Variant, compare
from candle_cli.scoring.text import difference_table, means_table

if TYPE_CHECKING:
    from candle_cli.scoring.score import ScoreSheet

ERROR_SCALE = 0.25
"""The error that an error map shows as its brightest colour."""
_COLOURS = {"inputs": "#9aa0a6", "prediction": "#d9730d"}
_OTHER_COLOURS = ("#2f6fb3", "#2a9d6f", "#8a4fb3", "#b3372f")


def write_score_report(path: Path, sheet: "ScoreSheet", progress: Progress = SILENT) -> None:
    values = sheet.prediction.scores.images
    measured = [sheet.metrics[name] for name in values if not np.isnan(values[name]).all()]
    of_whole_images = [metric for metric in measured if not metric.region]
    first = next(iter(of_whole_images), None)
    featured = {0: ""}
    if first:
        featured = best_median_worst(values[first.name], higher_is_better=first.higher_is_better)
    labels = _labels(sheet)
    versions = {role: Version(label, sheet.runs[role].images) for role, label in labels.items()}
    versions["gt"] = Version("Ground truth", sheet.gts)
    viewer = Viewer(path, sheet.names, versions, large=featured, progress=progress)
    captions = {role: score_captions(of_whole_images, sheet.runs[role].scores) for role in labels}
    others = cycle(_OTHER_COLOURS)
    colours = {role: _COLOURS.get(role) or next(others) for role in labels}
    variants, comparisons = _variants(sheet), list(sheet.comparisons.values())
    if "inputs" in variants:
        ours, inputs = variants["prediction"], variants["inputs"]
        comparisons.append(compare(ours, inputs, sheet.scorer.computed, sheet.scenes))
    viewer.write(
        "comparison.html",
        captions,
        sheet=sheet,
        extent=f"{counted(len(sheet.gts), 'image')} of {counted(len(set(sheet.scenes)), 'scene')}",
        labels=labels,
        first=first,
        featured=featured,
        featured_scores=captions["prediction"],
        error_maps={index: _error_map(viewer, index) for index in featured},
        error_scale=round(255 * ERROR_SCALE),
        means=means_table([(each, []) for each in variants.values()], sheet.scorer.computed),
        differences=[(c, difference_table(c, sheet.metrics)) for c in comparisons if c.gaps],
        worse_means=_worse_than_inputs(sheet),
        worse_images=_images_worse_than_inputs(sheet, first),
        placing=describe_placing(sheet.placing) if sheet.placing else None,
        colours=colours,
        histograms={metric.title: _histogram(sheet, metric, colours) for metric in of_whole_images},
        columns=_columns(sheet, measured, labels),
    )


def best_median_worst(values: Sequence[float], *, higher_is_better: bool) -> dict[int, str]:
    """The indices of up to three values, each with its word. A NaN is never chosen."""
    known = [index for index, value in enumerate(values) if not math.isnan(value)]
    order = sorted(known, key=values.__getitem__, reverse=higher_is_better)
    if len(order) == 1:
        return {order[0]: "only image"}
    median = {order[len(order) // 2]: "median"} if len(order) > 2 else {}
    return {order[0]: "best"} | median | {order[-1]: "worst"}


def score_captions(metrics: Sequence[Metric], scores: Scores) -> list[str]:
    """For each image, its scores as one line."""
    columns = [
        [f"{metric.title} {metric.show(value)}" for value in scores.images[metric.name]]
        for metric in metrics
    ]
    return [" · ".join(row) for row in zip(*columns, strict=True)]


def _labels(sheet: "ScoreSheet") -> dict[str, str]:
    """The name of each run, the inputs first. Seeds share a name, so each also gives its path."""
    labels = {"inputs": "Input"} if "inputs" in sheet.runs else {}
    runs = {role: run for role, run in sheet.runs.items() if role != "inputs"}
    names = [run.name for run in runs.values()]
    return labels | {
        role: f"{run.name} ({run.location})" if names.count(run.name) > 1 else run.name
        for role, run in runs.items()
    }


def _variants(sheet: "ScoreSheet") -> dict[str, Variant]:
    return {
        role: replace(variant, name="Input (unchanged)") if role == "inputs" else variant
        for role, variant in sheet.variants.items()
    }


def _worse_than_inputs(sheet: "ScoreSheet") -> list[str]:
    """The titles of the metrics in which the results' mean is worse than the inputs'."""
    if "inputs" not in sheet.variants:
        return []
    inputs, ours = sheet.variants["inputs"].mean, sheet.variants["prediction"].mean
    return [m.title for m in sheet.scorer.computed if m.is_better(inputs[m.name], ours[m.name])]


def _images_worse_than_inputs(sheet: "ScoreSheet", metric: Metric | None) -> set[int]:
    if not metric or "inputs" not in sheet.runs:
        return set()
    inputs, ours = (
        sheet.runs[role].scores.images[metric.name] for role in ("inputs", "prediction")
    )
    pairs = enumerate(zip(inputs, ours, strict=True))
    return {index for index, (before, after) in pairs if metric.is_better(before, after)}


def _columns(sheet: "ScoreSheet", metrics: list[Metric], labels: dict[str, str]) -> list[Column]:
    """Each metric of each run. The first metric also gets the result's lead over each other run."""
    roles = ["prediction", *(role for role in labels if role != "prediction")]
    columns = []
    for metric in metrics:
        values = {role: sheet.runs[role].scores.images[metric.name] for role in roles}
        for role in roles:
            cells = [metric.show(value) for value in values[role]]
            columns.append(Column(metric.title, labels[role] if roles[1:] else "", cells, role))
        for role in roles[1:] if metric is metrics[0] else ():
            pairs = zip(values["prediction"], values[role], strict=True)
            cells = [metric.show(0.0 if a == b else a - b, "+") for a, b in pairs]
            columns.append(Column(f"Δ {metric.title}", f"vs {labels[role]}", cells, against=role))
    return columns


def _histogram(sheet: "ScoreSheet", metric: Metric, colours: dict[str, str]) -> str:
    """The finite values of every run, as a data URL. The page draws the legend."""
    figure, (axis,) = new_figure(1, 2.4)
    values = {
        role: np.round(list(filter(math.isfinite, sheet.runs[role].scores.images[metric.name])), 6)
        for role in colours
    }
    bins = np.histogram_bin_edges(np.concatenate(list(values.values())), 16)
    for role, colour in colours.items():
        style = {"alpha": 0.6} if role in _COLOURS else {"histtype": "step", "linewidth": 1.5}
        axis.hist(values[role], bins, color=colour, **style)
    left_out = len(values) * len(sheet.gts) - sum(map(len, values.values()))
    note = f" ({left_out} infinite or missing, not drawn)" if left_out else ""
    axis.set(
        xlabel=literal(metric.title) + note, ylabel="images", ylim=(0, max(1, axis.get_ylim()[1]))
    )
    axis.yaxis.get_major_locator().set_params(integer=True)
    return data_url("png", as_png(figure, dpi=180))


def _error_map(viewer: Viewer, index: int) -> str:
    result, gt = viewer.preview("prediction", index), viewer.preview("gt", index)
    if result is None or gt is None:
        return "data:,"
    gt = shrink(gt, 480)
    error = brightness(np.abs(to_float(resize(result, size_of(gt))) - to_float(gt)))
    return jpeg_url(heat_map(error / ERROR_SCALE))
