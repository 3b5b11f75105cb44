"""A ranking in words and tables, for the terminal and for the page."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from candle_cli.errors import counted
from candle_cli.reports.pages import write_page
from candle_cli.scoring.ranking import MIN_SCENES, Ranking


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def heading(ranking: Ranking) -> str:
    split, protocol = ranking.split, ranking.scorer.protocol
    return (
        f"{counted(len(split.pairs), 'image')} of {counted(len(set(split.scenes)), 'scene')} from "
        f"{split.data}, {'at native size' if split.is_native else 'as resized copies'}; "
        f"protocol {protocol.name} ({protocol.description})"
    )


def scores_table(ranking: Ranking) -> Table:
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
    return Table(header, [*rows, ["inputs, unchanged", *shown(ranking.inputs.mean), "", "", ""]])


def lead_table(ranking: Ranking) -> Table:
    rows = []
    for lead in ranking.leads:
        gap = lead.gap
        mean, low, high = (lead.metric.show(value, "+") for value in (gap.mean, gap.low, gap.high))
        interval = "-" if lead.verdict == "unknown" else f"{low} to {high}"
        rows.append([lead.metric.title, mean, interval, lead.verdict])
    return Table(["first minus second", "mean", "95% interval", "the first is"], rows)


def recipes_table(ranking: Ranking) -> Table:
    """A column for each checkpoint, best first."""
    names = list(dict.fromkeys(row.candidate.weights for row in ranking.rows))
    rows = [
        [key, *(_as_text(values.get(name)) for name in names)]
        for key, values in ranking.recipes.items()
    ]
    return Table(["recipes differ in", *names], rows)


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or "-"
    return ",".join(map(_as_text, value)) if isinstance(value, list) else json.dumps(value)


def verdicts(ranking: Ranking) -> list[str]:
    """What to make of the first place."""
    lines = []
    if ranking.leads:
        ahead, behind = (
            " and ".join(lead.metric.title for lead in ranking.leads if lead.verdict == verdict)
            for verdict in ("better", "worse")
        )
        if ranking.lead_is_clear is None:
            lines.append(
                f"It takes {MIN_SCENES} scenes, and finite scores, to tell a lead from noise."
            )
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
        f"{weights} has trained on {count} of these pairs' truths, so its scores are too good."
        for weights, count in leaks.items()
        if count
    ]


def images_table(ranking: Ranking) -> Table:
    """Each image's value of the first metric, for every candidate."""
    metric = next((metric for metric in ranking.metrics if metric.per_image), None)
    if metric is None:
        return Table([], [])
    candidates = [row.candidate for row in ranking.rows]
    columns = [*(candidate.measured.scores for candidate in candidates), ranking.inputs]
    rows = [
        [pair.name, *(metric.show(scores.images[metric.name][index]) for scores in columns)]
        for index, pair in enumerate(ranking.split.pairs)
    ]
    return Table([metric.title, *(each.title for each in candidates), "inputs, unchanged"], rows)


def write_report(path: Path, ranking: Ranking) -> None:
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
