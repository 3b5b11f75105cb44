from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say, showing_progress
from candle_cli.errors import counted


def check_submission(
    archive: Annotated[Path, Argument(metavar="ZIP", help="A submission, made by any tool.")],
    inputs: options.ChallengeInputs = None,
    as_json: options.Json = False,
) -> None:
    """List what the leaderboard would reject or mis-score in a zip."""
    from candle_cli.submission.check import check_zip
    from candle_cli.submission.rules import expected_sizes

    with showing_progress() as progress:
        findings = check_zip(archive, expected_sizes(inputs) if inputs else None, progress)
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
    if findings.problems:
        raise Exit(1)
