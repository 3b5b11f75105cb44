import math
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.doubts import describe
from candle_cli.errors import counted
from candle_cli.imaging.sizes import format_size
from candle_cli.inference.settings import FileSettings, InferenceSettings
from candle_cli.runtime.progress import Progress, format_table

_TITLES = {"equal": "equal blend", "per_member": "fitted by member", "per_band": "fitted by band"}


@command
def ensemble(
    progress: Progress,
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
        Path | None,
        Option(metavar="DIR", help="The inputs, to run models on and to check folders."),
    ] = None,
    settings: InferenceSettings,
    files: FileSettings,
    device: options.Device = "auto",
    maps: options.Maps = None,
    assets: Assets,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Also replace or delete other files.")
    ] = False,
    report: options.Report = None,
) -> Output:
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
    from candle_cli.reports.gallery import write_results_page
    from candle_cli.reports.pages import claim_page

    page = claim_page(report, overwrite=overwrite) if report else None
    used, record, fitted, befores = blend_members(
        members,
        output,
        weights=weight or (),
        gt=fit,
        blend_file=blend,
        inputs=inputs,
        options=FolderOptions(settings, files, device=device, maps=maps, assets=assets),
        overwrite=overwrite,
        progress=progress,
    )
    if page:
        write_results_page(page, output, record, befores, progress)

    weights, scores, lines = used.matrix.tolist(), None, []
    if fitted:
        psnrs = {"members": fitted.members, **fitted.blends}
        scores = {"chosen": fitted.chosen, "folds": fitted.folds, "psnr": psnrs}
        title = f"{counted(fitted.count, 'image')}, {fitted.folds} folds by scene"
        names = [*members, *(_TITLES[kind] for kind in fitted.blends)]
        values = [[value] for value in (*fitted.members, *fitted.blends.values())]
        lines += _table([title, "PSNR"], names, values)
        lines.append(f"Kept: {_TITLES[fitted.chosen]}, saved as {output / 'blend.json'}\n")
    details = [f"{2**level} px" for level in range(len(weights[0]) - 1, 0, -1)]
    lines += _table(["member", "low band" if details else "weight", *details], members, weights)
    if details and used.size:
        size = format_size(used.size)
        lines.append(f"The band sizes are for {size} images, and scale with the image")
    lines.append(f"Wrote {counted(len(record.images), 'image')} to {output}")
    lines += describe(record.allowed) + ([f"Open {report} to see them"] if report else [])
    document = {
        "output": str(output),
        "count": len(record.images),
        "members": members,
        "weights": weights,
        "fit": scores,
        **record.model_dump(include={"seconds_per_image", "allowed"}),
    }
    return Output(document, lines)


def _table(header: list[str], names: list[str], values: list[list[float]]) -> list[str]:
    rows = zip(names, values, strict=True)
    return format_table(header, ([name, *(f"{value:.3f}" for value in row)] for name, row in rows))
