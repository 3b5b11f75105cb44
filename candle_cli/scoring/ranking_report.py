"""The tables and sentences of `candle evaluate`, for the terminal and for the HTML page."""

import json
from typing import Any

from candle_cli.errors import counted
from candle_cli.scoring.comparison import Ranking
from candle_cli.scoring.statistics import Variant
from candle_cli.scoring.text import TextTable, difference_table, means_table


def heading(ranking: Ranking) -> str:
    split = ranking.split
    return (
        f"{counted(len(split.pairs), 'image')} of {counted(len(set(split.scenes)), 'scene')} from "
        f"{split.data}, {'at native size' if split.is_native else 'as resized copies'}; "
        f"{ranking.scorer.description}"
    )


def scores_table(ranking: Ranking) -> TextTable:
    rows = [
        (
            row.variant,
            [
                "-" if row.seconds_per_image is None else f"{row.seconds_per_image:.2f}",
                str(row.rank_sum),
                str(row.rank),
            ],
        )
        for row in ranking.rows
    ]
    inputs = Variant("inputs, unchanged", [], [ranking.inputs])
    extra = ["s/image", "rank sum", "rank"]
    return means_table([*rows, (inputs, [])], ranking.scorer.computed, extra)


def lead_table(ranking: Ranking) -> TextTable:
    if not ranking.lead:
        return TextTable([], [])
    return difference_table(ranking.lead, ranking.scorer.metrics, "first minus second")


def recipes_table(ranking: Ranking) -> TextTable:
    """A column for each name that has a checkpoint, best first."""
    names = list(
        dict.fromkeys(c.name for row in ranking.rows for c in row.candidates if c.settings)
    )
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
    if (lead := ranking.lead) and lead.gaps:
        ahead, behind = (
            " and ".join(
                ranking.scorer.metrics[name].title
                for name, gap in lead.gaps.items()
                if gap.verdict == verdict
            )
            for verdict in ("better", "worse")
        )
        if ranking.lead_is_clear:
            scope = "over scenes and seeds" if lead.covers_seeds else "over these scenes"
            lines.append(f"The winner's lead in {ahead} holds {scope}.")
        elif behind:
            lines.append(f"The winner has no clear lead: the second is better in {behind}.")
        elif ranking.lead_is_clear is False:
            lines.append("The winner's lead is within noise.")
        lines.append(lead.caveat)
    if not ranking.beats_inputs:
        lines.append("The winner is no better than leaving the inputs unchanged.")
    leaks = {each.location: each.trained_on for each in ranking.candidates}
    return lines + [
        f"{weights} has trained on {count} of these ground truth images, "
        "so its scores are too good."
        for weights, count in leaks.items()
        if count
    ]
