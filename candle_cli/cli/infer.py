from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.console import print_allowed, print_json, say, say_loading, showing_progress
from candle_cli.cli.results_page import check_report, write_results_page
from candle_cli.doubts import allowing
from candle_cli.errors import counted
from candle_cli.inference.settings import FileSettings, InferenceSettings


@options.with_flags
def infer(
    inputs: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    output: options.OutputFolder,
    *,
    weights: options.Weights = None,
    settings: InferenceSettings,
    files: FileSettings,
    device: options.Device = "auto",
    devices: options.Devices = 1,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Redo finished images, and replace or delete other files."),
    ] = False,
    encoder_weights: options.EncoderWeights = None,
    maps: options.Maps = None,
    depth_model: options.DepthModel = None,
    code: options.Code = None,
    compiled: options.Compiled = False,
    report: options.Report = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Normalise the light in images of any size."""
    from candle_cli.inference.folder import FolderOptions, infer_folder

    assets = Assets(encoder_weights, depth_model, code or ())
    chosen = FolderOptions(settings, files, device, devices, maps, compiled, assets)
    check_report(report, overwrite=overwrite)
    say_loading("the model")
    with allowing(allow), showing_progress() as progress:
        result = infer_folder(inputs, output, weights, chosen, progress, overwrite=overwrite)
        write_results_page(report, output, result.record, progress, overwrite=overwrite)

    for problem in result.failed.values():
        say(f"error: {problem}")
    record = result.record
    if as_json:
        failed = [{"input": name, "error": problem} for name, problem in result.failed.items()]
        print_json(
            {
                "output": str(output),
                "written": result.written,
                "skipped": result.skipped,
                "failed": failed,
            }
            | {"device": record.device, "seconds_per_image": record.seconds_per_image}
            | {"allowed": record.allowed}
        )
    else:
        parts = [f"Wrote {counted(len(result.written), 'image')} to {output}"]
        parts += (
            [f"{record.seconds_per_image:.2f} s each on {record.device_name}"]
            if result.written
            else []
        )
        modes = sorted({record.images[name].mode for name in result.written})
        parts += [f"mode {' and '.join(modes)}"] if modes else []
        parts += [f"{len(result.skipped)} already done"] if result.skipped else []
        parts += [f"{len(result.failed)} failed"] if result.failed else []
        print(", ".join(parts))
        print_allowed(record.allowed)
        if report and record.images:
            print(f"Open {report} to compare them with their inputs")
    if result.failed:
        raise Exit(1)
