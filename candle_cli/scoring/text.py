"""The tables and sentences of a comparison, for the terminal and for the page."""

from collections.abc import Iterator
from typing import NamedTuple

from candle_cli.runtime.progress import format_table
from candle_cli.scoring.comparison import Comparison, Difference, Row
from candle_cli.scoring.leaderboard import describe_placing
from candle_cli.scoring.marks import marked
from candle_cli.scoring.statistics import MIN_SCENES, rank_sums
from candle_cli.training.differences import setting_text

_SHOWN_RECIPE_KEYS = 15
_SCENES_ONLY = "The interval covers scenes only"


class TextTable(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def terminal_lines(comparison: Comparison) -> Iterator[str]:
    yield heading(comparison)
    yield from format_table(*means_table(comparison))
    yield from comparison.notes
    header, keys = recipes_table(comparison)
    if keys:
        yield from ["", *format_table(header, keys[:_SHOWN_RECIPE_KEYS])]
    if keys[_SHOWN_RECIPE_KEYS:]:
        yield f"and {len(keys) - _SHOWN_RECIPE_KEYS} more, which --report and --json list"
    differences = [each for each in comparison.differences if each.gaps]
    if not comparison.baseline:
        for difference in differences:
            yield f"\n{difference.first.label} minus {difference.second.label}"
            yield from format_table(*difference_table(comparison, difference))
    elif differences:
        yield from ["", *format_table(*baseline_table(comparison))]
    command = ["To run the best checkpoint:", comparison.command] if comparison.command else []
    if lines := [*verdicts(comparison), *interval_notes(comparison), *command]:
        yield from ["", *lines]


def heading(comparison: Comparison) -> str:
    return f"{comparison.images.description}, {comparison.scorer.description}"


def title(row: Row) -> str:
    seeds = f" ({len(row.seeds)} seeds)" if row.seeds[1:] else ""
    return marked(row.label + seeds, row.marks)


def means_table(comparison: Comparison) -> TextTable:
    """A line for each row and, with masks, a line below it for each region."""
    by_name = comparison.scorer.metrics
    whole = [metric for metric in by_name.values() if not metric.region]
    header = ["", *(metric.title for metric in whole)]
    header += ["s/image", "rank sum", "rank"] if comparison.is_ranked else []
    lines = []
    for row in filter(None, [*comparison.shown, comparison.inputs]):
        lines.append([title(row), *map(row.show, whole)])
        if comparison.is_ranked and row is not comparison.inputs:
            seconds = "-" if row.seconds is None else f"{row.seconds:.2f}"
            lines[-1] += [seconds, str(comparison.rank_sums[row]), str(comparison.ranks[row])]
        for region in dict.fromkeys(metric.region for metric in by_name.values() if metric.region):
            in_region = (by_name.get(f"{region}/{metric.name}") for metric in whole)
            lines.append([f"  {region}", *(row.show(m) if m else "-" for m in in_region)])
    return TextTable(header, [line + [""] * (len(header) - len(line)) for line in lines])


def difference_table(comparison: Comparison, difference: Difference) -> TextTable:
    lines = []
    for name, gap in difference.gaps.items():
        metric = comparison.scorer.metrics[name]
        mean, low, high = (metric.show(value, "+") for value in (gap.mean, gap.low, gap.high))
        interval = "-" if gap.verdict == "unknown" else f"{low} to {high}"
        counts = (gap.higher, gap.lower) if metric.higher_is_better else (gap.lower, gap.higher)
        lines.append([metric.title, mean, interval, gap.verdict, *map(str, counts)])
    return TextTable(["", "mean", "95% interval", "the first is", "better in", "worse in"], lines)


def baseline_table(comparison: Comparison) -> TextTable:
    """The lines of `difference_table` for all rows in one table, with one metric after another."""
    tables = [(title(d.first), difference_table(comparison, d)) for d in comparison.differences]
    rows = [[name, *table.rows[n]] for n in range(len(tables[0][1].rows)) for name, table in tables]
    baseline = comparison.differences[0].second.label
    return TextTable(
        [f"minus {baseline}", "", "mean", "95% interval", "it is", "better in", "worse in"], rows
    )


def interval_notes(comparison: Comparison, *, with_advice: bool = True) -> list[str]:
    """What the intervals cover, and what they are corrected for."""
    differences = [each for each in comparison.differences if each.gaps]
    notes = list(dict.fromkeys(coverage(comparison, each) for each in differences))
    if len(differences) > 1 and comparison.scenes >= MIN_SCENES:
        notes.append(
            f"The intervals are widened for {len(differences)} comparisons (Bonferroni), so in "
            "each metric the 95% holds for all rows together."
        )
    if with_advice and any(note.startswith(_SCENES_ONLY) for note in notes):
        notes.append("To include seeds, give several runs one name, as NAME=PATH.")
    return notes


def coverage(comparison: Comparison, difference: Difference) -> str:
    """What the intervals cover. It is shown wherever they are."""
    scenes = comparison.scenes
    if scenes < MIN_SCENES:
        return f"Too few scenes ({scenes} of the {MIN_SCENES} needed) to test this difference."
    if difference.is_clear_lead is None:
        return "This difference cannot be tested, because some scores are not finite."
    if difference.covers_seeds:
        return (
            f"The interval covers the {scenes} scenes and the spread of the seeds "
            f"({len(difference.first.seeds)} against {len(difference.second.seeds)})."
        )
    return f"{_SCENES_ONLY} ({scenes}), not seeds: another training seed may reverse the order."


def recipes_table(comparison: Comparison) -> TextTable:
    """A column for each label that has a checkpoint."""
    labels = list(dict.fromkeys(source.given.label for source in comparison.checkpoints))
    lines = [
        [key, *(setting_text(values.get(label)) for label in labels)]
        for key, values in comparison.recipes.items()
    ]
    return TextTable(["recipes differ in", *labels], lines)


def verdicts(comparison: Comparison) -> list[str]:
    """Sentences on the first row: its place on a leaderboard, or how clear its lead is."""
    if not comparison.is_ranked:
        return [describe_placing(comparison.placing)] if comparison.placing else []
    lines, metrics = [], comparison.scorer.metrics
    leads = [] if comparison.baseline else comparison.differences
    for lead in leads:
        ahead, behind = (
            " and ".join(metrics[n].title for n, gap in lead.gaps.items() if gap.verdict == verdict)
            for verdict in ("better", "worse")
        )
        if lead.is_clear_lead:
            scope = "over scenes and seeds" if lead.covers_seeds else "over these scenes"
            lines.append(f"The winner's lead in {ahead} holds {scope}.")
        elif behind:
            lines.append(f"The winner has no clear lead: the second is better in {behind}.")
        elif lead.is_clear_lead is False:
            lines.append("The winner's lead is within noise.")
    if comparison.inputs:
        means = [comparison.shown[0].mean, comparison.inputs.mean]
        winner, inputs = rank_sums(means, comparison.metrics)
        if winner >= inputs:
            lines.append("The winner is no better than leaving the inputs unchanged.")
    return lines
