from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say, showing_progress
from candle_cli.doubts import allowing
from candle_cli.errors import counted

MAX_COUNT = 1_000_000
Seed = Annotated[
    int, Option(min=0, max=2**64 - 1, metavar="N", help="The same seed gives the same images.")
]


def synth(
    data: Annotated[
        Path,
        Argument(
            help="White-light pairs, renders, folders of shots of one scene, or plain photos."
        ),
    ],
    output: options.OutputFolder,
    count: Annotated[
        int | None,
        Option(
            min=1,
            max=MAX_COUNT,
            metavar="N",
            help="Pairs to write. By default, one for each source.",
        ),
    ] = None,
    seed: Seed = 0,
    material: Annotated[
        Literal["auto", "photos", "pairs", "shots"], Option(help="What DATA holds.")
    ] = "auto",
    light: Annotated[
        Literal["coloured", "colored", "colour", "color", "white", "mixed"],
        Option(metavar="coloured|white|mixed", help="The lamps. mixed is what training uses."),
    ] = "coloured",
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Write coloured-light pairs from white-lit images."""
    from candle_cli.data.manifest import SYNTHETIC_SHEET
    from candle_cli.synthetic.synth import synthesise

    lamps = light if light in ("white", "mixed") else "coloured"
    with allowing(allow), showing_progress() as progress:
        result = synthesise(
            data, output, count=count, seed=seed, material=material, light=lamps, progress=progress
        )
    for problem in result.failed:
        say(f"error: {problem}")
    if as_json:
        print_json({"output": str(output)} | asdict(result))
    elif result.count:
        nouns = {"photos": "photo", "pairs": "white-lit pair", "shots": "multi-lamp scene"}
        sources = " and ".join(
            counted(number, nouns[kind]) for kind, number in result.material.items()
        )
        print(
            f"Wrote {counted(result.count, 'pair')} from {sources}; see {output / SYNTHETIC_SHEET}"
        )
    if result.failed:
        raise Exit(1)
