import math
from pathlib import Path
from typing import Annotated

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, showing_progress
from candle_cli.errors import counted

_TITLES = {"equal": "equal blend", "per_member": "fitted by member", "per_band": "fitted by band"}


def ensemble(
    members: Annotated[
        list[str], Argument(help="Folders of predictions, checkpoints, or bundled names.")
    ],
    output: options.OutputFolder,
    weight: Annotated[
        list[float] | None,
        Option(min=0, metavar="W", help="One for each member. By default, equal."),
    ] = None,
    fit: Annotated[
        Path | None,
        Option(metavar="GT", help="Learn the blend on this truth, and save blend.json."),
    ] = None,
    blend: Annotated[Path | None, Option(metavar="FILE", help="Apply a saved blend.json.")] = None,
    inputs: Annotated[
        Path | None, Option(metavar="DIR", help="What the members that are models run on.")
    ] = None,
    mode: options.Mode = "auto",
    tta: options.Tta = "none",
    device: options.Device = "auto",
    maps: options.Maps = None,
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
    from candle_cli.ensemble import run
    from candle_cli.ensemble.members import ModelOptions
    from candle_cli.inference.settings import InferenceSettings

    running = ModelOptions(inputs, InferenceSettings(mode=mode, tta=tta), device, maps)
    with showing_progress() as progress:
        result = run.ensemble(
            members,
            output,
            weights=weight or (),
            truth=fit,
            blend_file=blend,
            options=running,
            progress=progress,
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
        )
        return
    if fitted:
        rows = [
            *zip(members, fitted.members, strict=True),
            *((_TITLES[k], v) for k, v in fitted.blends.items()),
        ]
        print_table(
            (f"{counted(count, 'image')}, {fitted.folds} folds by scene", "PSNR"),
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
    print(f"Wrote {counted(count, 'image')} to {output}")
