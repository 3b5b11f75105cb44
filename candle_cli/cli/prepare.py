import re
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Exit, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, say, showing_progress
from candle_cli.errors import counted, name_some


def prepare(
    data: Annotated[Path, Argument(help="A data set, in any known layout.")],
    output: options.OutputFolder,
    size: Annotated[str, Option(metavar="WxH", help="The size of the copies.")] = "1024x768",
    validation_share: Annotated[
        float,
        Option(
            min=0.001,
            max=0.9,
            metavar="SHARE",
            help="Scenes to hold out, if there is no validation split.",
        ),
    ] = 0.1,
    as_json: options.Json = False,
) -> None:
    """Check a data set, split it by scene, and cache a resized copy."""
    sides = re.fullmatch(r"([1-9]\d{1,3})\s*[xX×]\s*([1-9]\d{1,3})", size.strip())
    if not sides:
        raise BadParameter(
            "write it like 1024x768, with sides from 10 to 9999", param_hint="--size"
        )
    from candle_cli.data import prepare as preparing

    with showing_progress() as progress:
        result = preparing.prepare(
            data, output, (int(sides[1]), int(sides[2])), validation_share, progress
        )
    if result.orphans:
        count = counted(len(result.orphans), "image")
        say(f"note: {count} with no partner: {name_some(result.orphans, 20)}")
    for problem in result.broken:
        say(f"error: {problem}")
    splits = {
        name: {"pairs": len(entries), "scenes": len({entry.scene for entry in entries})}
        for name, entries in result.manifest.splits.items()
    }
    if as_json:
        problems = {"orphans": list(map(str, result.orphans)), "broken": result.broken}
        print_json({"output": str(output), "splits": splits, "reused": result.reused} | problems)
    else:
        print_table(
            ("split", "pairs", "scenes"),
            [(name, *map(str, row.values())) for name, row in splits.items()],
        )
        print(f"Prepared {output}" + (", without the broken files above" if result.broken else ""))
    if result.broken:
        raise Exit(1)
