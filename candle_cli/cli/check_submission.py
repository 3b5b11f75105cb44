from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from candle_cli.cli import options
from candle_cli.cli.console import print_allowed, print_json, say, showing_progress
from candle_cli.doubts import allowing
from candle_cli.errors import counted


def check_submission(
    archive: Annotated[Path, Argument(metavar="ZIP", help="A submission, made by any tool.")],
    inputs: options.ChallengeInputs = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """List what the leaderboard would reject or mis-score in a zip."""
    from candle_cli.submission import check

    with allowing(allow), showing_progress() as progress:
        findings = check.check_submission(archive, inputs, progress)
    for warning in findings.warnings:
        say(f"warning: {warning}")
    if as_json:
        print_json({"zip": str(archive), "ok": not findings.problems} | asdict(findings))
    elif findings.problems:
        print(
            f"{archive} has {counted(len(findings.problems), 'problem')}:",
            *findings.problems,
            sep="\n  ",
        )
    else:
        unchecked = "" if inputs else "; add --inputs to check their names and sizes"
        print(f"{archive} is fine: {counted(findings.count, 'image')}{unchecked}")
        print_allowed(findings.allowed)
    if findings.problems:
        raise Exit(1)
