from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_allowed, print_json, showing_progress
from candle_cli.doubts import allowing
from candle_cli.errors import counted


def release(
    results: Annotated[Path, Argument(help="A folder that infer or ensemble wrote.")],
    output: options.OutputFolder,
    inputs: Annotated[
        Path | None, Option(metavar="DIR", help="The results' inputs, if they have moved.")
    ] = None,
    weights: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Weights that have moved. May be repeated.")
    ] = None,
    code: options.Code = None,
    encoder_weights: options.EncoderWeights = None,
    depth_model: options.DepthModel = None,
    include: Annotated[
        list[Path] | None,
        Option(metavar="PATH", help="A file or folder that your code reads. May be repeated."),
    ] = None,
    offline: Annotated[
        bool, Option("--offline", help="Also include the pretrained models that were downloaded.")
    ] = False,
    device: options.Device = "auto",
    overwrite: Annotated[
        bool, Option("--overwrite", help="Also replace an edited fact sheet, or other models.")
    ] = False,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Write what a finalist hands in, and check that it reproduces the results."""
    from candle_cli.checkpoints.assets import Assets
    from candle_cli.release.release import ReleaseOptions, write_release
    from candle_cli.release.steps import MovedFiles

    chosen = ReleaseOptions(
        inputs=inputs,
        moved=MovedFiles(weights or (), Assets(encoder_weights, depth_model, code or ())),
        includes=include or (),
        offline=offline,
        device=None if device == "auto" else device,
        overwrite=overwrite,
    )
    with allowing(allow), showing_progress() as progress:
        result = write_release(results, output, chosen, progress)
    if as_json:
        print_json({"output": str(output), **asdict(result)})
        return
    print(f"Wrote {output} ({result.bytes / 1e6:.0f} MB). Its script {result.check.summary()}.")
    print_allowed(result.allowed)
    if result.downloads:
        print(f"It downloads {' and '.join(result.downloads)}; to include them, add --offline.")
    print(f"Fill in the {counted(result.gaps, 'gap')} marked TODO in {output / 'factsheet.md'}.")
