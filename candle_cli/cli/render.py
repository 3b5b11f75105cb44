from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, showing_progress
from candle_cli.errors import counted


def render(
    textures: Annotated[Path, Argument(help="Photos to paint the objects with.")],
    output: options.OutputFolder,
    count: Annotated[int, Option(min=1, metavar="N", help="Scenes to render.")] = 100,
    seed: options.Seed = 0,
    size: Annotated[
        int, Option(min=16, max=8192, metavar="N", help="The side of the pictures.")
    ] = 256,
    samples: Annotated[int, Option(min=1, metavar="N", help="Rays for each pixel.")] = 4,
    as_json: options.Json = False,
) -> None:
    """Render table-tops under one white lamp at a time, with Mitsuba."""
    from candle_cli.data.manifest import SYNTHETIC_SHEET
    from candle_cli.synthetic.render import LAMPS, render_tabletops

    with showing_progress() as progress:
        render_tabletops(
            textures, output, count=count, seed=seed, side=size, samples=samples, progress=progress
        )
    if as_json:
        print_json({"output": str(output), "count": count, "lamps": LAMPS})
    else:
        print(f"Rendered {counted(count, 'scene')}; see {output / SYNTHETIC_SHEET}")
