from pathlib import Path
from typing import Annotated

from typer import Argument

from candle_cli.analysis.settings import AnalyzeOptions
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.cli.console import say_loading
from candle_cli.doubts import describe
from candle_cli.errors import counted
from candle_cli.runtime.progress import Progress, format_table

_KEYS = ("mean", "worst", "unrelated")


@command
def analyze(
    progress: Progress,
    inputs: Annotated[Path, Argument(help="Images under coloured light.")],
    gt: Annotated[Path, Argument(metavar="GT", help="The same scenes under white light.")],
    output: options.OutputFolder,
    chosen: AnalyzeOptions,
    device: options.Device = "auto",
) -> Output:
    """Measure how much your lighting changes each encoder's features."""
    say_loading("the encoders")
    from candle_cli.analysis.analyze import analyze_encoders

    result = analyze_encoders(inputs, gt, output, chosen, device, progress)
    rows = [
        [name, str(layer["layer"]), *(f"{layer[key]:.3f}".replace("nan", "-") for key in _KEYS)]
        for name, found in result["encoders"].items()
        for layer in found["layers"]
    ]
    title = f"similarity over {counted(result['count'], 'pair')}"
    table = format_table((title, "layer", "mean", "worst 10%", "unrelated"), rows)
    see = f"See {output / 'features.png'} and {output / 'consistency.png'}"
    return Output(result, [*table, *describe(result["allowed"]), see])
