"""The HTML page of a comparison, for `--report` of `score` and `evaluate`."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from candle_cli.imaging.arrays import resize, shrink, size_of, to_float
from candle_cli.metrics.metric import Metric
from candle_cli.reports.pages import data_url, jpeg_url
from candle_cli.reports.plots import as_png, literal, new_figure
from candle_cli.reports.viewer import Column, Version, Viewer
from candle_cli.runtime.progress import Progress
from candle_cli.scoring import text
from candle_cli.scoring.comparison import Comparison, Difference, Row, Run
from candle_cli.scoring.marks import marked
from candle_cli.scoring.named_paths import short_names
from candle_cli.scoring.statistics import best_median_worst
from candle_cli.storage.output_file import OutputFile

_ERROR_GAIN = 4
"""The viewer too shows a difference this many times brighter."""
_COLOURS = ("#d9730d", "#2f6fb3", "#2a9d6f", "#8a4fb3", "#b3372f")
_INPUT_COLOUR = "#9aa0a6"
_MAX_COLUMNS = 16
"""With more scores for each image than this, the table of images shows only the first metric."""


def write_comparison_page(page: OutputFile, comparison: Comparison, progress: Progress) -> None:
    """The page is about the first row."""
    ours, inputs, images = comparison.shown[0], comparison.inputs, comparison.images
    rows = [*comparison.shown, *filter(None, [inputs])]
    measured = [
        comparison.scorer.metrics[name]
        for name, values in ours.images.items()
        if not np.isnan(values).all()
    ]
    whole = [metric for metric in measured if not metric.region]
    first = next(iter(whole), None)

    keys, versions = _versions(comparison)
    # The large pictures are those of the first row that has any.
    pictured = next(seed for row in rows for seed in row.seeds if seed in keys)
    featured = {} if keys[pictured] == "inputs" else {0: ""}
    if featured and first:
        values = pictured.scores.images[first.name]
        featured = best_median_worst(values, higher_is_better=first.higher_is_better)
    viewer = Viewer(page, images.names, versions, large=featured, progress=progress)
    captions = {key: _captions(whole, run) for run, key in keys.items()}
    differences = [
        *comparison.differences,
        *([comparison.difference(ours, inputs)] if inputs else []),
    ]
    colours = dict(zip(comparison.shown, _COLOURS, strict=False))
    colours = ({inputs: _INPUT_COLOUR} if inputs else {}) | colours
    worse_means, worse_images = [], []
    if inputs:
        means = [(m, inputs.mean[m.name], ours.mean[m.name]) for m in comparison.scorer.computed]
        worse_means = [m.title for m, before, after in means if m.is_better(before, after)]
    if inputs and first:
        pairs = enumerate(zip(inputs.images[first.name], ours.images[first.name], strict=True))
        worse_images = [n for n, (before, after) in pairs if first.is_better(before, after)]
    viewer.write(
        "comparison.html",
        captions,
        comparison=comparison,
        text=text,
        ours=ours,
        first=first,
        labels={key: version.label for key, version in versions.items()},
        pictured=keys[pictured],
        featured=featured,
        featured_scores=captions[keys[pictured]],
        error_maps={index: _error_map(viewer, keys[pictured], index) for index in featured},
        differences=[d for d in differences if d.gaps and d.second is not comparison.baseline],
        worse_means=worse_means,
        worse_images=worse_images,
        colours=colours,
        histograms={metric.title: _histogram(metric, colours) for metric in whole},
        scenes=_scenes(comparison, rows, first) if first else [],
        rows=rows,
        columns=_columns(rows, differences, measured, keys),
    )


def _versions(comparison: Comparison) -> tuple[dict[Run, str], dict[str, Version]]:
    """The key in the viewer of each run that has images, and the viewer's versions by key."""
    keys, versions = {}, {}
    if inputs := comparison.inputs:
        keys[inputs.seeds[0]], versions["inputs"] = "inputs", Version("Input", inputs.source.files)
    for row in comparison.shown:
        for seed, place in zip(row.seeds, short_names(row.locations), strict=True):
            if seed.results:
                keys[seed] = f"run{len(keys)}"
                label = f"{row.label} ({place})" if row.seeds[1:] else row.label
                versions[keys[seed]] = Version(
                    marked(label, seed.marks), seed.results, are_results=True
                )
    return keys, versions | {"gt": Version("Ground truth", comparison.images.gts)}


class _Scene(NamedTuple):
    name: str
    indices: list[int]
    """Its images, worst first."""
    cells: list[str]
    """The mean of each row."""


def _scenes(comparison: Comparison, rows: Sequence[Row], metric: Metric) -> list[_Scene]:
    """Worst first, by the first row. Scenes without a score come last."""
    members = defaultdict(list)
    for index, scene in enumerate(comparison.images.scenes):
        members[scene].append(index)

    def mean(row: Row, indices: Sequence[int]) -> float:
        known = [v for index in indices if not math.isnan(v := row.images[metric.name][index])]
        return sum(known) / len(known) if known else math.nan

    def badness(indices: Sequence[int]) -> tuple[bool, float]:
        value = mean(rows[0], indices)
        return math.isnan(value), value if metric.higher_is_better else -value

    return [
        _Scene(
            name,
            sorted(indices, key=lambda n: badness([n])),
            [metric.show(mean(row, indices)) for row in rows],
        )
        for name, indices in sorted(members.items(), key=lambda item: badness(item[1]))
    ]


def _captions(metrics: Sequence[Metric], run: Run) -> list[str]:
    """For each image, its scores as one line."""
    return [
        " · ".join(f"{m.title} {m.show(run.scores.images[m.name][index])}" for m in metrics)
        for index in range(len(run.source.files))
    ]


def _columns(
    rows: Sequence[Row],
    differences: Sequence[Difference],
    metrics: Sequence[Metric],
    keys: dict[Run, str],
) -> list[Column]:
    """Each metric of each row. The first metric also gets the differences."""
    columns = []
    for metric in (
        metrics if len(metrics) * len(rows) <= _MAX_COLUMNS or not rows[1:] else metrics[:1]
    ):
        for row in rows:
            cells = [metric.show(value) for value in row.images[metric.name]]
            label = marked(row.label, row.marks) if rows[1:] else ""
            columns.append(Column(metric.title, label, cells, keys.get(row.seeds[0])))
        for each in differences if metric is metrics[0] else ():
            ours, theirs = each.first.images[metric.name], each.second.images[metric.name]
            cells = [
                metric.show(0.0 if a == b else a - b, "+")
                for a, b in zip(ours, theirs, strict=True)
            ]
            sides = keys.get(each.first.seeds[0]), keys.get(each.second.seeds[0])
            who = f"{each.first.label} " if each.first is not rows[0] else ""
            columns.append(
                Column(f"Δ {metric.title}", f"{who}vs {each.second.label}", cells, *sides)
            )
    return columns


def _histogram(metric: Metric, colours: dict[Row, str]) -> str:
    """The finite values of these rows, as a data URL. The page draws the legend."""
    figure, (axis,) = new_figure(1, 2.4)
    values = [np.round(list(filter(math.isfinite, row.images[metric.name])), 6) for row in colours]
    bins = np.histogram_bin_edges(np.concatenate(values), 16)
    for each, colour in zip(values, colours.values(), strict=True):
        is_filled = colour in (_INPUT_COLOUR, _COLOURS[0])
        style = {"alpha": 0.6} if is_filled else {"histtype": "step", "linewidth": 1.5}
        axis.hist(each, bins, color=colour, **style)
    left_out = sum(len(row.images[metric.name]) for row in colours) - sum(map(len, values))
    note = f" ({left_out} infinite or missing, not drawn)" if left_out else ""
    axis.set(
        xlabel=literal(metric.title) + note, ylabel="images", ylim=(0, max(1, axis.get_ylim()[1]))
    )
    axis.yaxis.get_major_locator().set_params(integer=True)
    return data_url("png", as_png(figure, dpi=180))


def _error_map(viewer: Viewer, key: str, index: int) -> str:
    result, gt = viewer.preview(key, index), viewer.preview("gt", index)
    if result is None or gt is None:
        return "data:,"
    gt = shrink(gt, 480)
    error = np.abs(to_float(resize(result, size_of(gt))) - to_float(gt))
    return jpeg_url(np.minimum(_ERROR_GAIN * error, 1))
