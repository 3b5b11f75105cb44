from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, showing_progress
from candle_cli.doubts import allowing


def average(
    weights: Annotated[list[str], Argument(help="Two or more checkpoints of one architecture.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .safetensors file to write.")
    ],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Average the weights of checkpoints into one model."""
    if len(weights) < 2:
        raise BadParameter("name at least two checkpoints", param_hint="WEIGHTS")
    from candle_cli.checkpoints.averaging import average_files

    with allowing(allow), showing_progress() as progress:
        record = average_files(weights, output, overwrite=overwrite, progress=progress).training
    if as_json:
        declared = {"extra_data": record.extra_data, "used_test_inputs": record.used_test_inputs}
        print_json({"output": str(output), "weights": weights, **declared})
    else:
        print(f"Wrote the mean of {len(weights)} checkpoints to {output}")
