"""The tables that both `score` and `evaluate` show: the mean scores, and a difference."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from candle_cli.metrics.metric import Metric
from candle_cli.scoring.statistics import Comparison, Variant


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def means_table(
    variants: Iterable[tuple[Variant, Sequence[str]]],
    metrics: Iterable[Metric],
    extra_titles: Sequence[str] = (),
) -> TextTable:
    """A row for each variant and, with masks, a row below it for each region.

    Each variant comes with its cells for the columns of `extra_titles`.
    """
    by_name = {metric.name: metric for metric in metrics}
    whole = [metric for metric in by_name.values() if not metric.region]
    header = ["", *(metric.title for metric in whole), *extra_titles]
    rows = []
    for variant, extra_cells in variants:
        rows.append([variant.title, *map(variant.show, whole), *extra_cells])
        for region in dict.fromkeys(metric.region for metric in by_name.values() if metric.region):
            in_region = (by_name.get(f"{region}/{metric.name}") for metric in whole)
            rows.append([f"  {region}", *(variant.show(m) if m else "-" for m in in_region)])
    return TextTable(header, [row + [""] * (len(header) - len(row)) for row in rows])


def difference_table(
    comparison: Comparison, metrics: Mapping[str, Metric], title: str = ""
) -> TextTable:
    rows = []
    for name, gap in comparison.gaps.items():
        metric = metrics[name]
        mean, counts = metric.show(gap.mean, "+"), map(str, gap.wins_and_losses(metric))
        rows.append([metric.title, mean, gap.interval(metric), gap.verdict, *counts])
    return TextTable([title, "mean", "95% interval", "the first is", "better in", "worse in"], rows)
