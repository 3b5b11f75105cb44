import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from candle_cli.cli import comparison, options
from candle_cli.cli.console import print_json, print_table, showing_progress
from candle_cli.doubts import allowing


@options.with_flags
def figure(
    methods: Annotated[
        list[str],
        Argument(metavar="NAME=DIR...", help="Each method's folder or zip of results, yours last."),
    ],
    *,
    inputs: Annotated[Path, Option(metavar="DIR", help="The input images.")],
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE.pdf|.png", help="Where to write.")
    ],
    gt: Annotated[
        Path | None, Option(metavar="DIR", help="The ground truth. It adds a column, and PSNR.")
    ] = None,
    image: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="An input to show. May be repeated. By default, the best, median and worst.",
        ),
    ] = None,
    zoom: Annotated[
        list[str] | None,
        Option(
            metavar="X,Y,W,H|auto",
            help="The crop, in pixels; give one, or one for each --image. "
            "By default auto, which is where the methods differ most.",
        ),
    ] = None,
    protocol: comparison.ProtocolFlags,
    overwrite: comparison.Overwrite = False,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Draw a paper's comparison figure: a column for each method, with enlarged crops."""
    from candle_cli.reports.figure_grid import Box
    from candle_cli.scoring.figure import write_figure
    from candle_cli.scoring.named_paths import parse_named_path

    names, zooms = image or [], zoom or ["auto"]
    if len(zooms) not in (1, len(names)):
        raise BadParameter("give it once, or once for each --image", param_hint="--zoom")
    boxes = [None if text == "auto" else Box(*_zoom_numbers(text)) for text in zooms]
    named = [parse_named_path(text) for text in methods]
    conventions = protocol.find()
    with allowing(allow), showing_progress() as progress:
        drawn = write_figure(
            output,
            named,
            inputs,
            gt,
            names=names,
            boxes=boxes,
            protocol=conventions,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(
            {"output": str(output), "protocol": conventions.document() if gt else None}
            | drawn.document()
        )
        return
    if drawn.chosen_by:
        print(f"Chose the images by {drawn.chosen_by}. To choose your own, give --image.")
    if gt:
        print(f"PSNR with protocol {conventions.name} ({conventions.description})")
    print_table(
        ("image", "zoom", *(("Input", *drawn.methods) if gt else ())),
        [
            (
                f"{row.name} ({row.reason})" if row.reason else row.name,
                str(row.box),
                *(f"{value:.2f}" for value in row.psnr),
            )
            for row in drawn.rows
        ],
    )
    print(*drawn.notes, f"Wrote {output}", sep="\n")


def _zoom_numbers(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    numbers = [int(part) for part in parts if re.fullmatch("[0-9]{1,9}", part)]
    if len(parts) != 4 or len(numbers) != 4 or 0 in numbers[2:]:
        raise BadParameter(
            f"{text} is not a box; write auto, or the left, top, width and height in whole "
            "pixels, such as 120,80,300,200",
            param_hint="--zoom",
        )
    return numbers
