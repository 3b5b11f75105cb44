from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from candle_cli.cli.command import Output, command
from candle_cli.runtime.progress import Progress


@command
def average(
    weights: Annotated[list[str], Argument(help="Two or more checkpoints of one architecture.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The .safetensors file to write.")
    ],
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing file.")] = False,
    *,
    progress: Progress,
) -> Output:
    """Average the weights of checkpoints into one model."""
    if len(weights) < 2:
        raise BadParameter("name at least two checkpoints", param_hint="WEIGHTS")
    from candle_cli.checkpoints.averaging import average_files

    record = average_files(weights, output, overwrite=overwrite, progress=progress).training
    declared = {"extra_data": record.extra_data, "used_test_inputs": record.used_test_inputs}
    document = {"output": str(output), "weights": weights, **declared}
    return Output(document, [f"Wrote the mean of {len(weights)} checkpoints to {output}"])
