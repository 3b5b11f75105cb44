"""Runs the examples in the manual, and checks its links and its lists of flags."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import typer.main

from candle_cli.cli.app import app
from candle_cli.doubts import CHECKS
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "weights/README.md", *sorted(ROOT.glob("docs/**/*.md"))]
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


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def anchors_of(page):
    """The names that GitHub gives to the page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", prose_of(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@each_page
def test_each_link_leads_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


@each_page
def test_what_a_page_shows_works(candle, page, monkeypatch, request):
    if blocks(page, "python") or not all(needs_more for _, needs_more in commands_of(page)):
        shutil.copytree(request.getfixturevalue("demo"), "demo")
        shutil.copytree(ROOT / "examples", "examples")
        monkeypatch.chdir("demo")
    programs = []
    for language, default in (("toml", "mine.toml"), ("python", None)):
        for block in blocks(page, language):
            named = re.match(r"# (\w+\.(?:py|toml))\n", block)
            if name := named[1] if named else default:
                Path(name).write_text(block, encoding="utf-8")
            else:
                programs.append(block)
    for (name, *arguments), needs_more in commands_of(page):
        if needs_more:
            COMMANDS[name].make_context(name, arguments)  # Its flags can still be checked.
        else:
            candle(name, *arguments)
    for program in programs:
        exec(program, {})


def test_the_flag_tables_are_those_of_the_help_texts():
    pages = dict(runpy.run_path(ROOT / "docs/flag_tables.py")["current_pages"]())
    assert len(pages) == len(COMMANDS)
    for path, text in pages.items():
        assert path.read_text(encoding="utf-8") == text, "run python docs/flag_tables.py"


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_page_names_only_flags_that_exist(name):
    text = (ROOT / f"docs/commands/{name}.md").read_text(encoding="utf-8")
    named = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))
    assert named <= set().union(*map(flags_of, COMMANDS.values()))


def test_the_manual_lists_each_check_that_the_source_makes_and_no_other():
    section = (ROOT / "docs/commands.md").read_text(encoding="utf-8").split("## What stops")[1]
    listed = re.findall(r"(?m)^\| `([\w-]+)` \|", section.split("\n## ")[0])
    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("candle_cli/**/*.py"))
    made = re.findall(r'\b(?:refuse|is_allowed)\(\s*"([\w-]+)"', source)
    assert set(listed) == set(CHECKS) == set(made)


def flags_of(command):
    spellings = (flag for param in command.params for flag in param.opts + param.secondary_opts)
    return {flag for flag in spellings if flag.startswith("--")}


@pytest.mark.parametrize("page", ["method.md", "development.md", "formats.md"])
def test_the_source_files_that_a_page_names_exist(page):
    text = (ROOT / "docs" / page).read_text(encoding="utf-8")
    paths = re.findall(r"`([\w/]+(?:\.py|\.toml|/))`", text)
    assert len(paths) > 4
    for path in paths:
        assert (ROOT / "candle_cli" / path).exists() or (ROOT / path).exists(), path
