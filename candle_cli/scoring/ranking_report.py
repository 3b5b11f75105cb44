"""The tables and sentences of `candle evaluate`, for the terminal and for the HTML page."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from candle_cli.errors import counted
from candle_cli.reports.pages import write_page
from candle_cli.scoring.ranking import MIN_SCENES, Ranking


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def heading(ranking: Ranking) -> str:
    split, protocol = ranking.split, ranking.scorer.protocol
    return (
        f"{counted(len(split.pairs), 'image')} of {counted(len(set(split.scenes)), 'scene')} from "
        f"{split.data}, {'at native size' if split.is_native else 'as resized copies'}; "
        f"protocol {protocol.name} ({protocol.description})"
    )


def scores_table(ranking: Ranking) -> TextTable:
    metrics = ranking.metrics

    def shown(mean: dict[str, float]) -> list[str]:
        return [metric.show(mean[metric.name]) for metric in metrics]

    rows = [
        [
            row.candidate.title,
            *shown(row.candidate.mean),
            f"{row.candidate.measured.seconds_per_image:.2f}",
            str(row.rank_sum),
            str(row.rank),
        ]
        for row in ranking.rows
    ]
    header = ["", *(metric.title for metric in metrics), "s/image", "rank sum", "rank"]
    return TextTable(
        header, [*rows, ["inputs, unchanged", *shown(ranking.inputs.mean), "", "", ""]]
    )


def lead_table(ranking: Ranking) -> TextTable:
    rows = []
    for lead in ranking.leads:
        gap = lead.gap
        mean, low, high = (lead.metric.show(value, "+") for value in (gap.mean, gap.low, gap.high))
        interval = "-" if lead.verdict == "unknown" else f"{low} to {high}"
        rows.append([lead.metric.title, mean, interval, lead.verdict])
    return TextTable(["first minus second", "mean", "95% interval", "the first is"], rows)


def recipes_table(ranking: Ranking) -> TextTable:
    """A column for each checkpoint, best first."""
    names = list(dict.fromkeys(row.candidate.weights for row in ranking.rows))
    rows = [
        [key, *(_recipe_cell(values.get(name)) for name in names)]
        for key, values in ranking.recipes.items()
    ]
    return TextTable(["recipes differ in", *names], rows)


def _recipe_cell(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    return ",".join(map(_recipe_cell, value)) if isinstance(value, list) else json.dumps(value)


def verdicts(ranking: Ranking) -> list[str]:
    """Sentences that say how far the first place can be trusted."""
    lines = []
    if ranking.leads:
        ahead, behind = (
            " and ".join(lead.metric.title for lead in ranking.leads if lead.verdict == verdict)
            for verdict in ("better", "worse")
        )
        scenes = len(set(ranking.split.scenes))
        if scenes < MIN_SCENES:
            lines.append(
                f"Too few scenes ({scenes} of the {MIN_SCENES} needed) to test this difference."
            )
        elif ranking.lead_is_clear is None:
            lines.append("This difference cannot be tested, because some scores are not finite.")
        elif ranking.lead_is_clear:
            lines.append(f"The winner's lead is more than noise in {ahead}.")
        elif behind:
            lines.append(f"The winner has no clear lead: the second is better in {behind}.")
        else:
            lines.append("The winner's lead is within noise.")
    if not ranking.beats_inputs:
        lines.append("The winner is no better than leaving the inputs unchanged.")
    leaks = {row.candidate.weights: row.candidate.trained_on for row in ranking.rows}
    return lines + [
        f"{weights} has trained on {count} of these ground truth images, "
        "so its scores are too good."
        for weights, count in leaks.items()
        if count
    ]


def images_table(ranking: Ranking) -> TextTable:
    """The first metric, for every image and every candidate."""
    metric = next((metric for metric in ranking.metrics if metric.per_image), None)
    if metric is None:
        return TextTable([], [])
    candidates = [row.candidate for row in ranking.rows]
    columns = [*(candidate.measured.scores for candidate in candidates), ranking.inputs]
    rows = [
        [pair.name, *(metric.show(scores.images[metric.name][index]) for scores in columns)]
        for index, pair in enumerate(ranking.split.pairs)
    ]
    return TextTable(
        [metric.title, *(each.title for each in candidates), "inputs, unchanged"], rows
    )


def write_ranking_report(path: Path, ranking: Ranking) -> None:
    write_page(
        path,
        "ranking.html",
        ranking=ranking,
        heading=heading(ranking),
        verdicts=verdicts(ranking),
        scores=scores_table(ranking),
        lead=lead_table(ranking),
        recipes=recipes_table(ranking),
        images=images_table(ranking),
    )
