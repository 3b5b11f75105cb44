"""The demo, the bundled models, and every command that the manual shows."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import typer.main

import candle_cli
from candle_cli.cli.app import app, run
from candle_cli.imaging.images import find_images, read_image
from candle_cli.metrics.fidelity import colour_error, psnr
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "weights/README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def commands_of(page):
    """Each command's arguments, and whether its block says that it needs a GPU or a data set."""
    return [
        (shlex.split(line, comments=True)[1:], block.startswith("# Needs"))
        for block in blocks(page, "sh")
        for line in block.replace("\\\n", " ").splitlines()
        if line.startswith("candle ")
    ]


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual") / "demo"
    assert run(["demo", "-o", str(folder)]) == 0
    return folder


def test_the_demo_ends_with_better_scores_a_report_and_a_checked_zip(candle, demo):
    with (demo / "scores.csv").open(encoding="utf-8-sig") as file:
        gains = [float(row["psnr"]) - float(row["inputs_psnr"]) for row in csv.DictReader(file)]
    assert np.mean(gains) > 2
    assert "side-by-side" in (demo / "report.html").read_text(encoding="utf-8")
    assert candle("check-submission --json", demo / "submission.zip").json["count"] == len(gains)


def test_the_demo_keeps_out_of_a_folder_in_use(candle):
    Path("thesis.txt").touch()
    assert "not empty" in candle("demo -o .", code=1).err


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_what_a_page_shows_works(candle, demo, page, monkeypatch):
    for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
        assert (page.parent / link).exists()
    shutil.copytree(demo, "demo")
    monkeypatch.chdir("demo")
    for recipe in blocks(page, "toml"):
        Path("mine.toml").write_text(recipe, encoding="utf-8")
    for (name, *arguments), needs_more in commands_of(page):
        if needs_more:
            COMMANDS[name].make_context(name, arguments)  # Its flags can still be checked.
        else:
            candle(name, *arguments)
    for program in blocks(page, "python"):
        exec(program, {})


def test_the_reference_lists_every_flag():
    text = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    flags = {flag for c in COMMANDS.values() for option in c.params for flag in option.opts}
    assert [flag for flag in flags if flag.startswith("--") and flag not in text] == []
    assert [name for name in COMMANDS if f"## {name}" not in text] == []


def test_the_bundled_model_beats_white_balance_on_real_pairs(reference):
    """Shades of grey has 12.5°, and the unchanged inputs have 17.83 dB."""
    restore, folder = candle_cli.load(), reference / "data/pairs/coloured"
    pairs = [
        (restore(read_image(path)), read_image(folder / "gt" / path.name))
        for path in find_images(folder / "input")
    ]
    assert np.mean([colour_error(*pair) for pair in pairs]) < 11.5
    assert np.mean([psnr(*pair) for pair in pairs]) > 17.83 + 2
