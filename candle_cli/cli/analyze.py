from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, say_loading, showing_progress
from candle_cli.doubts import allowing, describe
from candle_cli.errors import counted


def analyze(
    inputs: Annotated[Path, Argument(help="Images under coloured light.")],
    gt: Annotated[Path, Argument(metavar="GT", help="The same scenes under white light.")],
    output: options.OutputFolder,
    encoder: Annotated[
        list[str] | None,
        Option(
            metavar="NAME[=FILE]",
            help="A name or a folder. By default: DINOv3, DINOv2, CLIP and ResNet-50.",
        ),
    ] = None,
    size: Annotated[
        int, Option(min=64, max=2048, metavar="N", help="Resize images to N×N for the encoders.")
    ] = 448,
    max_pairs: Annotated[
        int, Option(min=1, metavar="N", help="Use at most N pairs, evenly spaced.")
    ] = 100,
    device: options.Device = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace files that candle did not write.")
    ] = False,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Measure how much your lighting changes each encoder's features."""
    say_loading("the encoders")
    from candle_cli.analysis.analyze import analyze_encoders

    with allowing(allow), showing_progress() as progress:
        result = analyze_encoders(
            inputs,
            gt,
            output,
            encoder or (),
            side=size,
            max_pairs=max_pairs,
            device=device,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(result)
        return
    rows = [
        (
            name,
            str(layer["layer"]),
            *(f"{layer[key]:.3f}".replace("nan", "-") for key in ("mean", "worst", "unrelated")),
        )
        for name, found in result["encoders"].items()
        for layer in found["layers"]
    ]
    title = f"similarity over {counted(result['count'], 'pair')}"
    print_table((title, "layer", "mean", "worst 10%", "unrelated"), rows)
    for sentence in describe(result["allowed"]):
        print(sentence)
    print(f"See {output / 'features.png'} and {output / 'consistency.png'}")
