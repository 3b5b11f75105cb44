from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.runtime.progress import Progress, format_table
from candle_cli.scoring.settings import FigureOptions


@command
def figure(
    progress: Progress,
    methods: Annotated[
        list[str],
        Argument(
            metavar="NAME=PATH...",
            help="Each method's results, checkpoint or run folder, yours last. Of several runs "
            "with one NAME, the median in validation is shown.",
        ),
    ],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE.pdf|.png", help="Where to write.")
    ],
    chosen: FigureOptions,
    assets: Assets,
    device: options.Device = "auto",
) -> Output:
    """Draw a paper's comparison figure: a column for each method, with enlarged crops."""
    from candle_cli.scoring.figure import write_figure

    drawn = write_figure(output, methods, chosen, assets, device, progress)
    return Output(drawn, _lines(drawn))


def _lines(drawn: dict[str, Any]) -> Iterator[str]:
    if drawn["chosen_by"]:
        yield f"Chose the images by {drawn['chosen_by']}. To choose your own, give --image."
    if protocol := drawn["protocol"]:
        yield f"PSNR with protocol {protocol['name']} ({protocol['description']})"
    rows = []
    for row in drawn["images"]:
        name = f"{row['name']} ({row['chosen_as']})" if row["chosen_as"] else row["name"]
        psnrs = [row["input_psnr"], *row["psnr"].values()] if protocol else []
        rows.append([name, str(row["zoom"]), *(f"{value:.2f}" for value in psnrs)])
    scored = ["Input", *drawn["methods"]] if protocol else []
    yield from format_table(["image", "zoom", *scored], rows)
    yield from [*drawn["notes"], f"Wrote {drawn['output']}"]
