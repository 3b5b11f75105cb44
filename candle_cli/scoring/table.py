"""The results table of a paper, as LaTeX, Markdown or CSV. This module does not import torch."""

import html
import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from candle_cli.errors import CandleError
from candle_cli.metrics.metric import Metric
from candle_cli.scoring.marks import marked
from candle_cli.scoring.masks import RegionMetric
from candle_cli.scoring.statistics import Gap, mean_and_std
from candle_cli.storage.files import write_csv
from candle_cli.storage.output_file import OutputFile

_NOTE_LETTERS = 56
"""A line of a note that is this long fits one column of a paper."""


class Cost(NamedTuple):
    """None where it is not known."""

    parameters: float | None = None
    trainable: float | None = None
    gmacs: float | None = None
    seconds: float | None = None


@dataclass(frozen=True)
class TableRow:
    name: str
    seeds: Sequence[Mapping[str, float]]
    """For each seed, the score of each metric by its name."""
    cost: Cost = field(default_factory=Cost)
    is_ranked: bool = True
    """False for a row that cannot be marked as best or second, such as the unchanged inputs."""
    marks: Sequence[str] = ()
    gaps: Mapping[str, Gap] = field(default_factory=dict)
    """Its difference from the baseline, by metric."""

    @property
    def title(self) -> str:
        return marked(self.name, self.marks)

    def mean_and_std(self, metric: Metric) -> tuple[float, float]:
        return mean_and_std([seed.get(metric.name, math.nan) for seed in self.seeds])


def claim_table(path: Path, *, overwrite: bool = False) -> OutputFile:
    """Call this before any long work."""
    if path.suffix.lower() not in (".tex", ".md", ".csv"):
        raise CandleError(f"cannot write the table to {path}; name a .tex, .md or .csv file")
    return OutputFile.claim(path, "evaluate", overwrite=overwrite)


def write_table(
    file: OutputFile,
    rows: Sequence[TableRow],
    metrics: Sequence[Metric],
    caption: str = "",
    notes: Sequence[str] = (),
) -> None:
    """The suffix chooses the format. `caption` says how the scores were measured.

    `notes` qualify the scores, so they are printed with the table.
    """
    suffix = file.path.suffix.lower()
    if suffix == ".csv":
        with file.writing() as path:
            write_csv(path, *_csv_table(rows, metrics, " ".join([caption, *notes])))
    else:
        format_as = format_latex if suffix == ".tex" else format_markdown
        file.write(format_as(rows, metrics, caption, notes))


def _csv_table(
    rows: Sequence[TableRow], metrics: Sequence[Metric], note: str
) -> tuple[list[str], list[list[object]]]:
    """Numbers are not rounded, and an unknown one is an empty cell."""
    scores = [f"{metric.name}{ending}" for metric in metrics for ending in ("", "_std")]
    compared = list(dict.fromkeys(name for row in rows for name in row.gaps))
    endings = ("difference", "low", "high", "verdict")
    lines: list[list[object]] = []
    for row in rows:
        cells: list[object] = [value for metric in metrics for value in row.mean_and_std(metric)]
        cost = row.cost
        cells += [
            cost.parameters,
            cost.gmacs,
            note,
            " ".join(row.marks),
            cost.trainable,
            cost.seconds,
        ]
        for gap in map(row.gaps.get, compared):
            limits = [gap.low, gap.high] if gap and gap.verdict != "unknown" else ["", ""]
            cells += [gap and gap.mean, *limits, gap and gap.verdict]
        lines.append(
            [
                row.name,
                len(row.seeds),
                *("" if isinstance(c, float) and math.isnan(c) else c for c in cells),
            ]
        )
    header = ["name", "seeds", *scores, "parameters", "gmacs", "note", "marks"]
    header += ["trainable_parameters", "seconds_per_image"]
    return header + [f"{name}_{ending}" for name in compared for ending in endings], lines


class _Cell(NamedTuple):
    value: str
    std: str = ""
    place: int = 0
    """1 for the best of its column, and 2 for the second best."""


class _Column(NamedTuple):
    title: str
    cells: list[_Cell]
    arrow: str = ""
    group: str = ""
    """The region of a mask that the column is about."""


def _columns(rows: Sequence[TableRow], metrics: Iterable[Metric]) -> list[_Column]:
    """Every column but the names. A column of seeds or of costs is left out if it is empty."""
    columns = []
    for metric in metrics:
        columns.append(_score_column(rows, metric))
        if any(metric.name in row.gaps for row in rows):
            cells = [_Cell(_format_gap(row.gaps.get(metric.name), metric)) for row in rows]
            columns.append(_Column(f"Δ {metric.title}", cells))
    if any(len(row.seeds) > 1 for row in rows):
        seeds = [_Cell(str(len(row.seeds)) if row.is_ranked else "-") for row in rows]
        columns.append(_Column("Seeds", seeds))
    costs = {
        "Params (M)": [row.cost.parameters and row.cost.parameters / 1e6 for row in rows],
        "Trainable (M)": [row.cost.trainable and row.cost.trainable / 1e6 for row in rows],
        "GMACs": [row.cost.gmacs for row in rows],
        "Time (s)": [row.cost.seconds for row in rows],
    }
    for title, values in costs.items():
        if any(value is not None for value in values):
            columns.append(_Column(title, [_Cell(_format_cost(value)) for value in values]))
    return columns


def _format_cost(value: float | None) -> str:
    """Two decimals, or two significant digits for a tiny network."""
    if value is None:
        return "-"
    digits = 1 - math.floor(math.log10(value)) if 0 < value < 0.1 else 2
    return f"{value:.{digits}f}"


def _digits(metric: Metric) -> int:
    return 2 if metric.name in ("psnr", "fid") else metric.digits


def _format_gap(gap: Gap | None, metric: Metric) -> str:
    if gap is None or math.isnan(gap.mean):
        return "-"
    texts = (f"{value:+.{_digits(metric)}f}" for value in (gap.mean, gap.low, gap.high))
    mean, low, high = (text.replace("-", "\N{MINUS SIGN}").replace("inf", "∞") for text in texts)
    return mean if gap.verdict == "unknown" else f"{mean} ({low}, {high})"


def _score_column(rows: Sequence[TableRow], metric: Metric) -> _Column:
    whole = metric.whole if isinstance(metric, RegionMetric) else metric
    digits = _digits(whole)

    def show(value: float) -> str:
        return "" if math.isnan(value) else f"{value:.{digits}f}".replace("inf", "∞")

    scores = [row.mean_and_std(metric) for row in rows]
    # Rank the rounded values, so that numbers that look equal are marked alike.
    ranked = [
        round(mean, digits) if row.is_ranked and not math.isnan(mean) else None
        for row, (mean, _) in zip(rows, scores, strict=True)
    ]
    best = sorted({value for value in ranked if value is not None}, reverse=metric.higher_is_better)
    cells = [
        _Cell(show(mean) or "-", show(std), best.index(value) + 1 if value in best[:2] else 0)
        for (mean, std), value in zip(scores, ranked, strict=True)
    ]
    arrow = "↑" if metric.higher_is_better else "↓"
    return _Column(whole.title, cells, arrow, metric.region.capitalize())


def format_markdown(
    rows: Sequence[TableRow],
    metrics: Iterable[Metric],
    caption: str = "",
    notes: Sequence[str] = (),
) -> str:
    def cell_text(cell: _Cell) -> str:
        # GitHub underlines <ins>, and removes <u>.
        shown = ("{}", "**{}**", "<ins>{}</ins>")[cell.place].format(cell.value)
        return f"{shown} ± {cell.std}" if cell.std else shown

    columns = _columns(rows, metrics)
    lines = [
        ["Method", *(_markdown_text(f"{c.group} {c.title} {c.arrow}") for c in columns)],
        [":--", *("--:" for _ in columns)],
    ]
    for index, row in enumerate(rows):
        lines.append([_markdown_text(row.title), *(cell_text(c.cells[index]) for c in columns)])
    table = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return table + "".join(f"\n{_markdown_text(text)}\n" for text in (*notes, caption) if text)


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", html.escape(_one_line(text), quote=False))


def format_latex(
    rows: Sequence[TableRow],
    metrics: Iterable[Metric],
    caption: str = "",
    notes: Sequence[str] = (),
) -> str:
    """A `tabular`, to `\\input` inside a `table` with its own caption. It needs booktabs."""

    def cell_text(cell: _Cell) -> str:
        value = "--" if cell.value == "-" else _latex_text(cell.value)
        shown = ("{}", r"\textbf{{{}}}", r"\underline{{{}}}")[cell.place].format(value)
        return rf"{shown} $\pm$ {cell.std}" if cell.std else shown

    def line(cells: Iterable[str]) -> str:
        return " & ".join(cells) + r" \\"

    columns = _columns(rows, metrics)
    lines = [r"% Needs \usepackage{booktabs}.", *([f"% {_one_line(caption)}"] if caption else [])]
    lines += [rf"\begin{{tabular}}{{l{'c' * len(columns)}}}", r"\toprule"]
    if any(column.group for column in columns):
        titles, rules, start = [""], "", 2
        for group, members in groupby(column.group for column in columns):
            count = len(list(members))
            titles.append(rf"\multicolumn{{{count}}}{{c}}{{{group}}}")
            rules += rf"\cmidrule(lr){{{start}-{start + count - 1}}}" if group else ""
            start += count
        lines += [line(titles), rules]
    lines += [
        line(["Method", *(_latex_text(f"{c.title} {c.arrow}") for c in columns)]),
        r"\midrule",
    ]
    for index, row in enumerate(rows):
        lines.append(line([_latex_text(row.title), *(cell_text(c.cells[index]) for c in columns)]))
    lines.append(r"\bottomrule")
    for text in (text for note in notes for text in textwrap.wrap(note, _NOTE_LETTERS)):
        cell = rf"\multicolumn{{{len(columns) + 1}}}{{l}}{{\footnotesize {_latex_text(text)}}}"
        lines.append(line([cell]))
    return "\n".join([*lines, r"\end{tabular}", ""])


_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # Without braces, `[` or `*` at the start of a row would be an argument of the `\\` before it.
    **{character: f"{{{character}}}" for character in "[*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "†": r"\dag{}",
    "↑": r"$\uparrow$",
    "↓": r"$\downarrow$",
    "∞": r"$\infty$",
    "\N{MINUS SIGN}": "$-$",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "Δ": r"$\Delta$",
    # pdfLaTeX has Greek letters only in formulas. Unicode spells lambda without the b.
    **{
        letter: f"$\\{unicodedata.name(letter).split()[-1].lower().replace('lamda', 'lambda')}$"
        for letter in "αβγδεζηθικλμνξπρστυφχψω"
    },
}


def _latex_text(text: str) -> str:
    escaped = _one_line(text).translate(str.maketrans(_LATEX))
    return re.sub("-(?=-)", "-{}", escaped)  # `--tta` would get a dash.


def _one_line(text: str) -> str:
    """Line breaks and control characters become spaces, and accents join their letters."""
    composed = unicodedata.normalize("NFC", text)
    return " ".join("".join(c if c.isprintable() else " " for c in composed).split())
