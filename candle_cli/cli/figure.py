import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, showing_progress
from candle_cli.doubts import allowing
from candle_cli.scoring.settings import ProtocolSettings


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
    settings: ProtocolSettings,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a file that you edited, or candle did not write.")
    ] = False,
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
    protocol = settings.find_protocol()
    with allowing(allow), showing_progress() as progress:
        drawn = write_figure(
            output,
            named,
            inputs,
            gt,
            protocol,
            names=names,
            boxes=boxes,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(drawn)
        return
    if drawn["chosen_by"]:
        print(f"Chose the images by {drawn['chosen_by']}. To choose your own, give --image.")
    if gt:
        print(f"PSNR with protocol {protocol.name} ({protocol.description})")
    rows = []
    for row in drawn["images"]:
        name = f"{row['name']} ({row['chosen_as']})" if row["chosen_as"] else row["name"]
        psnrs = [row["input_psnr"], *row["psnr"].values()] if gt else []
        rows.append([name, str(row["zoom"]), *(f"{value:.2f}" for value in psnrs)])
    print_table(["image", "zoom", *(["Input", *drawn["methods"]] if gt else [])], rows)
    print(*drawn["notes"], f"Wrote {output}", sep="\n")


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
