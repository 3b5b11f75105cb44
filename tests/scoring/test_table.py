import csv
import math
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from candle_cli.errors import CandleError
from candle_cli.metrics.lookup import LabMae, Psnr
from candle_cli.scoring.masks import region_metrics
from candle_cli.scoring.table import (
    Cost,
    TableRow,
    claim_table,
    format_latex,
    format_markdown,
    write_table,
)

METRICS = [Psnr(), LabMae()]
ROWS = [
    TableRow("Input", [{"psnr": 40, "lab-mae": 0.1}], is_ranked=False),
    TableRow("poor", [{"psnr": 20.004, "lab-mae": 3}]),
    TableRow(
        "ours",
        [{"psnr": 30, "lab-mae": 5}, {"psnr": 31, "lab-mae": 5}],
        Cost(1_234_000, gmacs=0.0123),
    ),
    TableRow("other", [{"psnr": 25.126, "lab-mae": math.nan}]),
]
AWKWARD = [
    "[a] R&D_50% #1",
    "*$x^2$ {b} ~c",
    r"\input{x} a|b <i>",
    'λ=0.1 --tta "é"',
    "`a`\n**b** &amp;",
]


def markdown_cells(text):
    page = ElementTree.fromstring(MarkdownIt().enable("table").render(text))
    return [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]


def test_markdown_marks_the_best_and_the_second_in_each_direction():
    assert format_markdown(ROWS, METRICS).splitlines() == [
        "| Method | PSNR ↑ | LAB MAE ↓ | Seeds | Params (M) | GMACs |",
        "| :-- | --: | --: | --: | --: | --: |",
        "| Input | 40.00 | 0.10 | - | - | - |",
        "| poor | 20.00 | **3.00** | 1 | - | - |",
        "| ours | **30.50** ± 0.71 | <ins>5.00</ins> ± 0.00 | 2 | 1.23 | 0.012 |",
        "| other | <ins>25.13</ins> | - | 1 | - | - |",
    ]


def test_latex_uses_booktabs():
    assert format_latex(ROWS[1:3], METRICS[:1]).splitlines()[1:] == [
        r"\begin{tabular}{lcccc}",
        r"\toprule",
        r"Method & PSNR $\uparrow$ & Seeds & Params (M) & GMACs \\",
        r"\midrule",
        r"poor & \underline{20.00} & 1 & -- & -- \\",
        r"ours & \textbf{30.50} $\pm$ 0.71 & 2 & 1.23 & 0.012 \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_a_mark_is_printed_in_latex_and_not_left_in_a_comment():
    rows = [TableRow("ours", [{"psnr": 1}], marks=["Why."])]
    assert format_latex(rows, [Psnr()], "", ["† ours: Why."]).splitlines()[-4:-1] == [
        r"ours \dag{} & \textbf{1.00} \\",
        r"\bottomrule",
        r"\multicolumn{2}{l}{\footnotesize \dag{} ours: Why.} \\",
    ]


def test_scores_that_look_equal_are_marked_alike():
    rows = [TableRow("a", [{"psnr": value}]) for value in (20.001, 20.002, math.inf)]
    table = format_markdown(rows, [Psnr()])
    assert (table.count("<ins>20.00</ins>"), table.count("**∞**")) == (2, 1)


def test_csv_has_unrounded_numbers_and_no_formula():
    write_table(claim_table(Path("t.csv")), [*ROWS, TableRow('=A1,"é"', [{"psnr": 1}])], METRICS)
    with open("t.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert (rows[1]["psnr"], rows[1]["psnr_std"], rows[3]["lab-mae"]) == ("20.004", "", "")
    assert (float(rows[2]["psnr_std"]), rows[2]["parameters"]) == (math.sqrt(0.5), "1234000")
    assert rows[4]["name"] == '\'=A1,"é"'


@pytest.mark.parametrize("name", ["t.tex", "t.md", "t.csv"])
def test_a_table_replaces_only_a_table_that_candle_wrote(name):
    path = Path(name)
    write_table(claim_table(path), ROWS, METRICS)
    write_table(claim_table(path), ROWS[:2], METRICS)
    assert b"ours" not in path.read_bytes()
    edited = path.read_bytes() + b"Published,1,27.39\n"
    path.write_bytes(edited)
    with pytest.raises(CandleError, match="not an earlier output"):
        write_table(claim_table(path), ROWS, METRICS)
    assert path.read_bytes() == edited


@given(st.sampled_from(AWKWARD) | st.text("ab\\|*_`[]()<>&#!~$;é \n", min_size=1))
def test_a_name_stays_text_in_markdown(name):
    rows = markdown_cells(format_markdown([TableRow(name, [{"psnr": 1}])], [Psnr()]))
    assert rows[1:] == [[" ".join(name.split()), "1.00"]]


def test_a_name_stays_text_in_latex():
    table = format_latex([TableRow(name, [{"psnr": 1}]) for name in AWKWARD[:3]], [Psnr()])
    assert [line.rpartition(" & ")[0] for line in table.splitlines()[5:8]] == [
        r"{[}a] R\&D\_50\% \#1",
        r"{*}\$x\textasciicircum{}2\$ \{b\} \textasciitilde{}c",
        r"\textbackslash{}input\{x\} a\textbar{}b \textless{}i\textgreater{}",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles():
    metrics = [*METRICS, *region_metrics(METRICS).values()]
    rows = [*ROWS, *(TableRow(name, [{"psnr": math.inf}]) for name in AWKWARD)]
    write_table(claim_table(Path("table.tex")), rows, metrics, "50% of\n\\bad", ["† a_b: 5%"])
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    ran = subprocess.run(["pdflatex", "-halt-on-error", "paper"], capture_output=True, input=b"")
    assert ran.returncode == 0, ran.stdout
