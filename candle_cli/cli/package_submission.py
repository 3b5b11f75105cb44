from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.doubts import describe
from candle_cli.errors import counted
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import real_path
from candle_cli.submission.settings import PackageOptions


@command
def package_submission(
    progress: Progress,
    prediction: Annotated[Path, Argument(metavar="PRED", help="A folder of results.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="ZIP", help="By default, submissions/PRED.zip."),
    ] = None,
    inputs: options.ChallengeInputs = None,
    *,
    stated: PackageOptions,
) -> Output:
    """Write the zip to upload to the leaderboard."""
    from candle_cli.submission.package import write_submission

    target = output or Path("submissions") / f"{real_path(prediction).name}.zip"
    result = write_submission(prediction, target, stated, inputs, progress)
    for warning in result.warnings:
        progress.line(f"warning: {warning}")
    size = target.stat().st_size
    wrote = f"Wrote and checked {target}: {counted(result.count, 'image')}, {size / 1e6:.1f} MB"
    lines = [wrote, *result.readme.text().splitlines(), *describe(result.allowed)]
    return Output({"zip": str(target), "bytes": size} | asdict(result), lines)
