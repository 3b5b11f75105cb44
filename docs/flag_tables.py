"""Write each command's table of flags into its page, from the help texts.

Run `python docs/flag_tables.py` after you change a flag. A test checks that the pages are current.
"""

import re
from collections import defaultdict
from pathlib import Path

import typer.main

from candle_cli.cli.app import app

PAGES = Path(__file__).with_name("commands")
REPEATED = " May be repeated."
IN_THE_INDEX = ("--allow", "--json")
NEVER_SHARED = ("--output", "--overwrite")


def row(option):
    names = " / ".join(option.opts[:1] + option.secondary_opts)
    value = option.metavar or ""
    text = option.help
    if option.default is not None and option.default is not False and option.default != "":
        text += f" Default: `{option.default}`."
    cells = f"`{f'{names} {value}'.strip()}`", text.replace("*", r"\*")
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def tables():
    """A flag that several commands share is described once, on the page of the first."""
    first_page = {}
    for name, command in typer.main.get_command(app).commands.items():
        rows, shared = [], defaultdict(list)
        for option in command.params:
            flag = option.opts[0]
            if not flag.startswith("--") or flag in IN_THE_INDEX:
                continue
            page = first_page.setdefault((flag, option.help.removesuffix(REPEATED)), name)
            if page == name or flag in NEVER_SHARED:
                rows.append(row(option))
            else:
                shared[page].append(f"`{flag}`")
        parts = ["\n".join(["| Flag | Meaning |", "|---|---|", *rows])] if rows else []
        parts += [f"As in [`{p}`]({p}.md): {', '.join(flags)}." for p, flags in shared.items()]
        yield name, "\n\n".join(parts)


def current_pages():
    """The text that each page should have."""
    for name, table in tables():
        path = PAGES / f"{name}.md"
        text = path.read_text(encoding="utf-8")
        before, _, after = re.split(r"<!-- /?flags -->", text)
        yield path, f"{before}<!-- flags -->\n{table}\n<!-- /flags -->{after}"


if __name__ == "__main__":
    for path, text in current_pages():
        path.write_text(text, encoding="utf-8")
