from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.errors import counted
from candle_cli.runtime.progress import Progress

MAX_COUNT = 1_000_000
Seed = Annotated[
    int, Option(min=0, max=2**64 - 1, metavar="N", help="The same seed gives the same images.")
]


@command
def synth(
    progress: Progress,
    data: Annotated[
        Path, Argument(help="White-light pairs, renders, folders of shots of a scene, or photos.")
    ],
    output: options.OutputFolder,
    count: Annotated[
        int | None,
        Option(min=1, max=MAX_COUNT, metavar="N", help="Pairs to write, or one per source."),
    ] = None,
    seed: Seed = 0,
    material: Annotated[
        Literal["auto", "photos", "pairs", "shots"],
        Option(
            metavar="auto|photos|pairs|shots", help="The kind of source images. auto guesses it."
        ),
    ] = "auto",
    light: Annotated[
        Literal["coloured", "colored", "colour", "color", "white", "mixed"],
        Option(metavar="coloured|white|mixed", help="The lamps. mixed is what training uses."),
    ] = "coloured",
) -> Output:
    """Write coloured-light pairs from white-lit images."""
    from candle_cli.data.manifest import SYNTHETIC_SHEET
    from candle_cli.synthetic.synth import synthesise

    lamps = light if light in ("white", "mixed") else "coloured"
    result = synthesise(
        data, output, count=count, seed=seed, material=material, light=lamps, progress=progress
    )
    nouns = {"photos": "photo", "pairs": "white-lit pair", "shots": "multi-lamp scene"}
    sources = " and ".join(counted(number, nouns[kind]) for kind, number in result.material.items())
    line = f"Wrote {counted(result.count, 'pair')} from {sources}; see {output / SYNTHETIC_SHEET}"
    document = {"output": str(output)} | asdict(result)
    return Output(document, [line] if result.count else [], result.failed)
