from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.cli.synth import MAX_COUNT, Seed
from candle_cli.errors import counted
from candle_cli.runtime.progress import Progress


@command
def render(
    progress: Progress,
    source: Annotated[
        Path, Argument(help="A folder of meshes. Given images instead, it renders simple shapes.")
    ],
    output: options.OutputFolder,
    textures: Annotated[
        Path | None, Option(metavar="DIR", help="Images to use as textures for the objects.")
    ] = None,
    backdrops: Annotated[
        Path | None, Option(metavar="DIR", help="Textures for the table. By default, --textures.")
    ] = None,
    cutouts: Annotated[
        Path | None, Option(metavar="DIR", help="Photos of objects on white, to put on the table.")
    ] = None,
    count: Annotated[
        int, Option(min=1, max=MAX_COUNT, metavar="N", help="Scenes to render.")
    ] = 100,
    seed: Seed = 0,
    size: Annotated[
        int, Option(min=16, max=8192, metavar="N", help="The side of the square images.")
    ] = 256,
    samples: Annotated[int, Option(min=1, max=4096, metavar="N", help="Rays for each pixel.")] = 4,
    miniature: Annotated[
        bool, Option("--miniature", help="Write a small data set for each track, with splits.")
    ] = False,
) -> Output:
    """Render table-top scenes with hard shadows, and their shadow-free ground truth."""
    from candle_cli.data.manifest import SYNTHETIC_SHEET
    from candle_cli.synthetic.render.renderer import render_tabletops
    from candle_cli.synthetic.render.tabletop import LAMPS

    render_tabletops(
        source,
        output,
        count=count,
        textures=textures,
        backdrops=backdrops,
        cutouts=cutouts,
        miniature=miniature,
        seed=seed,
        side=size,
        samples=samples,
        progress=progress,
    )
    line = f"Rendered {counted(count, 'scene')}; see {output / SYNTHETIC_SHEET}"
    return Output({"output": str(output), "count": count, "lamps": LAMPS}, [line])
