from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.cli.console import say_loading
from candle_cli.doubts import describe
from candle_cli.errors import counted
from candle_cli.inference.settings import FileSettings, InferenceSettings
from candle_cli.runtime.progress import Progress


@command
def infer(
    progress: Progress,
    inputs: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="DIR|FILE", help="A folder or, for one input, an image."),
    ],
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
    maps: options.Maps = None,
    assets: Assets,
    compiled: options.Compiled = False,
    report: options.Report = None,
) -> Output:
    """Normalise the light in images of any size."""
    from candle_cli.inference.folder import FolderOptions, infer_file, infer_folder
    from candle_cli.inference.photo_files import names_a_file
    from candle_cli.reports.gallery import write_results_page
    from candle_cli.reports.pages import claim_page

    chosen = FolderOptions(settings, files, device, devices, maps, compiled, assets)
    page = claim_page(report, overwrite=overwrite) if report else None
    say_loading("the model")
    run, folder = (infer_file, output.parent) if names_a_file(output) else (infer_folder, output)
    result = run(inputs, output, weights, chosen, progress, overwrite=overwrite)
    record = result.record
    if page:
        write_results_page(page, folder, record, {}, progress)

    document = {
        "output": str(output),
        "written": result.written,
        "skipped": result.skipped,
        "failed": [{"input": name, "error": problem} for name, problem in result.failed.items()],
        **record.model_dump(include={"settings", "device", "seconds_per_image", "allowed"}),
    }
    parts = [f"Wrote {counted(len(result.written), 'image')} to {output}"]
    if modes := sorted({record.images[name].mode for name in result.written}):
        parts.append(f"{record.seconds_per_image:.2f} s each on {record.device_name}")
        parts.append(f"mode {' and '.join(modes)}")
    if tiles := sorted(
        {str(tile) for name in result.written if (tile := record.images[name].tile)}
    ):
        parts.append(f"tiles of {' and '.join(tiles)} px")
    parts += [f"{len(result.skipped)} already done"] if result.skipped else []
    parts += [f"{len(result.failed)} failed"] if result.failed else []
    lines = [", ".join(parts), *describe(record.allowed)]
    if report and record.images:
        lines.append(f"Open {report} to compare them with their inputs")
    return Output(document, lines, list(result.failed.values()))
