from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument

from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.doubts import describe
from candle_cli.errors import counted
from candle_cli.runtime.progress import Progress


@command
def check_submission(
    progress: Progress,
    archive: Annotated[Path, Argument(metavar="ZIP", help="A submission, made by any tool.")],
    inputs: options.ChallengeInputs = None,
) -> Output:
    """List what the leaderboard would reject or mis-score in a zip."""
    from candle_cli.submission import check

    findings = check.check_submission(archive, inputs, progress)
    for warning in findings.warnings:
        progress.line(f"warning: {warning}")
    if problems := findings.problems:
        lines = [f"{archive} has {counted(len(problems), 'problem')}:"]
        lines += (f"  {problem}" for problem in problems)
    else:
        unchecked = "" if inputs else "; add --inputs to check their names and sizes"
        lines = [f"{archive} is fine: {counted(findings.count, 'image')}{unchecked}"]
        lines += describe(findings.allowed)
    document = {"zip": str(archive), "ok": not problems} | asdict(findings)
    return Output(document, lines, has_failed=bool(problems))
