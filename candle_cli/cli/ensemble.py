import math
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.console import print_allowed, print_json, print_table, showing_progress
from candle_cli.cli.results_page import check_report, write_results_page
from candle_cli.doubts import allowing
from candle_cli.errors import counted
from candle_cli.inference.settings import InferenceSettings

_TITLES = {"equal": "equal blend", "per_member": "fitted by member", "per_band": "fitted by band"}


@options.with_flags
def ensemble(
    members: Annotated[
        list[str],
        Argument(help="Folders or zips of results, checkpoints, or bundled models' names."),
    ],
    output: options.OutputFolder,
    *,
    weight: Annotated[
        list[float] | None,
        Option(min=0, metavar="W", help="Repeat it for each member. By default, equal weights."),
    ] = None,
    fit: Annotated[
        Path | None,
        Option(metavar="GT", help="Fit the blend to this ground truth, and save blend.json."),
    ] = None,
    blend: Annotated[Path | None, Option(metavar="FILE", help="Apply a saved blend.json.")] = None,
    inputs: Annotated[
        Path | None, Option(metavar="DIR", help="The input images, if a member is a model.")
    ] = None,
    settings: InferenceSettings,
    device: options.Device = "auto",
    maps: options.Maps = None,
    encoder_weights: options.EncoderWeights = None,
    depth_model: options.DepthModel = None,
    code: options.Code = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Also replace or delete other files.")
    ] = False,
    report: options.Report = None,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Blend the results of several models."""
    if sum(map(bool, (weight, fit, blend))) > 1:
        raise BadParameter("use only one of --weight, --fit and --blend")
    if weight and (len(weight) != len(members) or not 0 < sum(weight) < math.inf):
        raise BadParameter(
            f"give {len(members)} finite weights, one for each member, and not all 0",
            param_hint="--weight",
        )
    from candle_cli.ensemble.ensemble import blend_members
    from candle_cli.inference.folder import FolderOptions

    assets = Assets(encoder_weights, depth_model, code or ())
    model_options = FolderOptions(settings, device=device, maps=maps, assets=assets)
    check_report(report, overwrite=overwrite)
    with allowing(allow), showing_progress() as progress:
        result = blend_members(
            members,
            output,
            weights=weight or (),
            gt=fit,
            blend_file=blend,
            inputs=inputs,
            options=model_options,
            overwrite=overwrite,
            progress=progress,
        )
        write_results_page(
            report, output, result.record, progress, result.befores, overwrite=overwrite
        )

    fitted, count, weights = result.fit, len(result.record.images), result.blend.matrix.tolist()
    if as_json:
        scores = fitted and {
            "chosen": fitted.chosen,
            "folds": fitted.folds,
            "psnr": {"members": fitted.members, **fitted.blends},
        }
        print_json(
            {
                "output": str(output),
                "count": count,
                "members": members,
                "weights": weights,
                "fit": scores,
            }
            | {"seconds_per_image": result.record.seconds_per_image}
            | {"allowed": result.record.allowed}
        )
        return
    if fitted:
        rows = [
            *zip(members, fitted.members, strict=True),
            *((_TITLES[k], v) for k, v in fitted.blends.items()),
        ]
        print_table(
            (f"{counted(fitted.count, 'image')}, {fitted.folds} folds by scene", "PSNR"),
            [(name, f"{value:.3f}") for name, value in rows],
        )
        print(f"Kept: {_TITLES[fitted.chosen]}, saved as {output / 'blend.json'}\n")
    levels = len(weights[0]) - 1
    bands = (
        ["low band", *(f"{2**level} px" for level in range(levels, 0, -1))]
        if levels
        else ["weight"]
    )
    print_table(
        ("member", *bands),
        [(name, *(f"{w:.3f}" for w in row)) for name, row in zip(members, weights, strict=True)],
    )
    if levels and result.blend.size:
        print(
            "The band sizes are for {}×{} images, and scale with the image".format(
                *result.blend.size
            )
        )
    print(f"Wrote {counted(count, 'image')} to {output}")
    print_allowed(result.record.allowed)
    if report:
        print(f"Open {report} to see them")
