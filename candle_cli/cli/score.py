from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, showing_progress
from candle_cli.errors import CandleError, counted

if TYPE_CHECKING:
    from candle_cli.scoring.score import ScoreSheet


# `evaluate` has these options too.
ProtocolName = Annotated[
    Literal["ntire", "candle", "rln2", "shadow"],
    Option(help="The SSIM window and image size to use."),
]
Luma = Annotated[bool, Option("--luma", help="Compute PSNR and SSIM on the Y channel.")]
CropBorder = Annotated[int, Option(min=0, metavar="N", help="Crop N pixels from each side.")]
GtMean = Annotated[
    bool, Option("--gt-mean", help="Scale each result to its ground truth's mean brightness.")
]
Masks = Annotated[
    Path | None,
    Option(metavar="DIR", help="Shadow masks. Also score the shadow and non-shadow regions."),
]


def score(
    prediction: Annotated[
        str, Argument(metavar="PRED", help="A folder of results, or a submission zip.")
    ],
    gt: Annotated[Path, Argument(metavar="GT", help="The folder of ground truth.")],
    metrics: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Any of psnr, ssim, lpips, fid, colour (or color), lab-mae, and your own "
            "FILE.py:NAME. By default, the first four.",
        ),
    ] = None,
    protocol: ProtocolName = "ntire",
    luma: Luma = False,
    crop_border: CropBorder = 0,
    gt_mean: GtMean = False,
    masks: Masks = None,
    inputs: Annotated[
        Path | None, Option(metavar="DIR", help="Also score the unchanged inputs.")
    ] = None,
    against: Annotated[
        list[str] | None,
        Option(
            metavar="[NAME=]PRED2",
            help="Compare with another run. May be repeated; runs with one NAME are seeds.",
        ),
    ] = None,
    track: Annotated[
        Literal["color", "colour", "white"] | None,
        Option(help="Place the scores on a 2026 leaderboard."),
    ] = None,
    partial: Annotated[
        bool, Option("--partial", help="Allow ground truth images that have no result.")
    ] = False,
    metric_weights: options.MetricWeights = None,
    device: options.Device = "auto",
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write a CSV file with one row for each image.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write an HTML report.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Score results against the ground truth: PSNR, SSIM, LPIPS and FID."""
    from candle_cli.metrics.protocols import find_protocol
    from candle_cli.scoring.leaderboard import describe_placing
    from candle_cli.scoring.named_paths import parse_named_path
    from candle_cli.scoring.score import score_folders
    from candle_cli.scoring.scorer import Scorer

    conventions = find_protocol(protocol, luma=luma, crop_border=crop_border, gt_mean=gt_mean)
    scorer = Scorer(conventions, metric_names(metrics), metric_weights, device, masks)
    with showing_progress() as progress:
        sheet = score_folders(
            parse_named_path(prediction),
            gt,
            scorer,
            inputs=inputs,
            against=[parse_named_path(run) for run in against or ()],
            track=track,
            partial=partial,
            csv=csv,
            report=report,
            progress=progress,
        )
    if as_json:
        print_json(sheet.document())
        return
    _print_sheet(sheet)
    if sheet.placing:
        print(f"\n{describe_placing(sheet.placing)}")


def metric_names(text: str | None) -> list[str] | None:
    """The value of `--metrics` as a list. An unknown name is a usage error."""
    from candle_cli.metrics.lookup import split_names

    if text is None:
        return None
    try:
        names = split_names(text)
    except CandleError as error:
        raise BadParameter(str(error), param_hint="--metrics") from error
    if not names:
        raise BadParameter("name at least one, such as psnr", param_hint="--metrics")
    return names


def _print_sheet(sheet: "ScoreSheet") -> None:
    from candle_cli.scoring.text import difference_table, means_table

    print(f"{counted(len(sheet.gts), 'image')}, {sheet.scorer.description}")
    variants = [
        replace(variant, name=f"{variant.name} (unchanged)") if role == "inputs" else variant
        for role, variant in sheet.variants.items()
    ]
    print_table(*means_table([(variant, []) for variant in variants], sheet.metrics.values()))
    comparisons = [each for each in sheet.comparisons.values() if each.gaps]
    for comparison in comparisons:
        print(f"\n{comparison.first.name} minus {comparison.second.name}")
        print_table(*difference_table(comparison, sheet.metrics))
    if comparisons:
        print("", *dict.fromkeys(each.caveat for each in comparisons), sep="\n")
