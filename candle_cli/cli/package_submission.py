import math
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_allowed, print_json, say, showing_progress
from candle_cli.doubts import allowing
from candle_cli.errors import counted, name_some


def package_submission(
    prediction: Annotated[Path, Argument(metavar="PRED", help="A folder of results.")],
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="ZIP", help="By default, submissions/PRED.zip."),
    ] = None,
    inputs: options.ChallengeInputs = None,
    extra_data: Annotated[
        bool | None,
        Option("--extra-data/--no-extra-data", help="By default, what the checkpoints record."),
    ] = None,
    description: Annotated[str, Option(metavar="TEXT", help="The readme's last line.")] = "",
    runtime: Annotated[
        float | None, Option(metavar="SECONDS", help="Time per image. By default, as measured.")
    ] = None,
    on_cpu: Annotated[bool | None, Option("--cpu/--gpu", help="By default, as recorded.")] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a zip that candle did not write.")
    ] = False,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Write the zip to upload to the leaderboard."""
    if runtime is not None and not 0 < runtime < math.inf:
        raise BadParameter("it must be a number of seconds above 0", param_hint="--runtime")
    from candle_cli.storage.files import real_path
    from candle_cli.submission.package import StatedValues, write_submission

    target = output or Path("submissions") / f"{real_path(prediction).name}.zip"
    stated = StatedValues(runtime, on_cpu, extra_data, description)
    with allowing(allow), showing_progress() as progress:
        result = write_submission(prediction, target, stated, inputs, progress, overwrite=overwrite)

    by_kind = defaultdict(list)
    for name, format_differences in result.converted.items():
        by_kind[", ".join(format_differences)].append(name)
    for kind, names in by_kind.items():
        say(f"note: converted to 8-bit RGB PNG from {kind}: {name_some(names)}")
    for warning in result.warnings:
        say(f"warning: {warning}")
    if inputs is None:
        say("note: names and sizes were not checked; add --inputs to check them")
    size = target.stat().st_size
    if as_json:
        print_json({"zip": str(target), "bytes": size} | asdict(result))
    else:
        print(f"Wrote and checked {target}: {counted(result.count, 'image')}, {size / 1e6:.1f} MB")
        print(result.readme.text(), end="")
        print_allowed(result.allowed)
