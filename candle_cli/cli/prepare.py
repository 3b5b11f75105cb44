from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.imaging.sizes import parse_size
from candle_cli.runtime.progress import Progress, format_table


@command
def prepare(
    data: Annotated[
        Path, Argument(help="A data set, in a known layout or as the flags describe it.")
    ],
    output: options.OutputFolder,
    size: Annotated[str, Option(metavar="WxH", help="The size of the copies.")] = "1024x768",
    validation_share: Annotated[
        float,
        Option(
            min=0.001,
            max=0.9,
            metavar="SHARE",
            help="The fraction of scenes to hold out, if there is no validation split.",
        ),
    ] = 0.1,
    input_pattern: Annotated[
        str | None, Option(metavar="PATTERN", help="Inputs' paths below DATA, with {scene} and *.")
    ] = None,
    truth_pattern: Annotated[
        str | None, Option(metavar="PATTERN", help="Ground truth paths, likewise.")
    ] = None,
    pairs: Annotated[
        Path | None,
        Option(metavar="FILE.csv", help="Columns: input, gt; optional: scene, split."),
    ] = None,
    *,
    progress: Progress,
) -> Output:
    """Check a data set, split it by scene, and cache a resized copy."""
    try:
        sides = parse_size(size, 10, 9999)
    except ValueError as error:
        raise BadParameter(str(error), param_hint="--size") from error
    if (input_pattern is None) != (truth_pattern is None):
        raise BadParameter("give both --input-pattern and --truth-pattern")
    if pairs and input_pattern is not None:
        raise BadParameter("give patterns or --pairs, not both")
    from candle_cli.data.dataset import Finder
    from candle_cli.data.explicit import PairList, Patterns
    from candle_cli.data.manifest import PAIR_LIST
    from candle_cli.data.prepare import prepare_data_set

    finder: Finder | None = PairList(pairs) if pairs else None
    if input_pattern is not None and truth_pattern is not None:
        finder = Patterns(input_pattern, truth_pattern)

    result = prepare_data_set(data, output, sides, validation_share, progress, finder)
    splits = {
        name: {"pairs": len(entries), "scenes": len({entry.scene for entry in entries})}
        for name, entries in result.manifest.splits.items()
    }
    document = {
        "output": str(output),
        "splits": splits,
        "reused": result.reused,
        "orphans": list(map(str, result.orphans)),
        "broken": result.broken,
        "notes": result.notes,
    }
    rows = [(name, *map(str, row.values())) for name, row in splits.items()]
    examples = (entries[0].native or entries[0] for entries in result.manifest.splits.values())
    lines = [
        *format_table(("split", "pairs", "scenes"), rows),
        *(f"Paired {example.input} with {example.truth}" for example in examples),
        f"Every pair is listed in {output / PAIR_LIST}",
        f"Prepared {output}" + (", without the broken files above" if result.broken else ""),
    ]
    return Output(document, lines, result.broken)
