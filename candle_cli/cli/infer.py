from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Exit, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, say, say_loading, showing_progress
from candle_cli.cli.results_page import check_report, write_results_page
from candle_cli.errors import counted


def infer(
    inputs: Annotated[list[Path], Argument(help="Images, or folders of them.")],
    output: options.OutputFolder,
    weights: options.Weights = None,
    mode: options.Mode = "auto",
    tile: Annotated[
        int | None,
        Option(min=16, metavar="N", help="Tile side in pixels. By default, the checkpoint's."),
    ] = None,
    overlap: Annotated[
        int | None,
        Option(min=0, metavar="N", help="Tile overlap. By default, an eighth of the tile."),
    ] = None,
    working_size: options.WorkingSize = None,
    tta: options.Tta = "none",
    device: options.Device = "auto",
    devices: options.Devices = 1,
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"],
        Option(help="auto is mixed precision on CUDA, and fp32 elsewhere."),
    ] = "auto",
    file_format: Annotated[
        Literal["png", "jpg", "tiff"], Option("--format", help="The results' file type.")
    ] = "png",
    bit_depth: Annotated[
        Literal["8", "16"], Option(help="Bits in each channel of the results.")
    ] = "8",
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Redo finished images, and replace other files in the way."),
    ] = False,
    encoder_weights: options.EncoderWeights = None,
    maps: options.Maps = None,
    depth_model: options.DepthModel = None,
    code: options.Code = None,
    compiled: options.Compiled = False,
    report: options.Report = None,
    as_json: options.Json = False,
) -> None:
    """Normalise the light in images of any size."""
    if file_format == "jpg" and bit_depth == "16":
        raise BadParameter("JPEG holds 8 bits; use png or tiff", param_hint="--bit-depth")
    if tile and overlap and 2 * overlap > tile:
        raise BadParameter("it must be at most half of --tile", param_hint="--overlap")
    from candle_cli.checkpoints.assets import Assets
    from candle_cli.inference.folder import FolderOptions, infer_folder
    from candle_cli.inference.settings import InferenceSettings

    flags = {"mode": mode, "tile": tile, "overlap": overlap, "tta": tta, "precision": precision}
    chosen = FolderOptions(
        InferenceSettings.parse(flags | {"working_size": working_size}, "settings"),
        device=device,
        devices=devices,
        format=file_format,
        bit_depth=int(bit_depth),
        overwrite=overwrite,
        maps=maps,
        compiled=compiled,
        assets=Assets(encoder_weights, depth_model, code or ()),
    )
    check_report(report)
    say_loading("the model")
    with showing_progress() as progress:
        result = infer_folder(inputs, output, weights, chosen, progress)
        write_results_page(report, output, result.record, progress)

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
        if report and record.images:
            print(f"Open {report} to compare them with their inputs")
    if result.failed:
        raise Exit(1)
