from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, showing_progress
from candle_cli.errors import CandleError, counted

if TYPE_CHECKING:
    from candle_cli.scoring.score import ScoreSheet


def score(
    prediction: Annotated[
        Path, Argument(metavar="PRED", help="A folder of results, or a submission zip.")
    ],
    gt: Annotated[Path, Argument(metavar="GT", help="The folder of ground truth.")],
    metrics: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Any of psnr, ssim, lpips, fid, colour (or color), and your own FILE.py:NAME. "
            "By default, the first four.",
        ),
    ] = None,
    protocol: Annotated[
        Literal["ntire", "candle", "rln2"], Option(help="The SSIM window and image size to use.")
    ] = "ntire",
    luma: Annotated[bool, Option("--luma", help="Compute PSNR and SSIM on the Y channel.")] = False,
    crop_border: Annotated[
        int, Option(min=0, metavar="N", help="Crop N pixels from each side.")
    ] = 0,
    inputs: Annotated[
        Path | None, Option(metavar="DIR", help="Also score the unchanged inputs.")
    ] = None,
    against: Annotated[
        list[Path] | None,
        Option(metavar="PRED2", help="Compare with another run, image by image. May be repeated."),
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
        Path | None, Option(metavar="FILE.html", help="Write an HTML report, as one file.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Score results against the ground truth: PSNR, SSIM, LPIPS and FID."""
    from candle_cli.metrics.protocols import find_protocol
    from candle_cli.scoring.leaderboard import describe_placing
    from candle_cli.scoring.score import score_folders
    from candle_cli.scoring.scorer import Scorer

    conventions = find_protocol(protocol, luma=luma, crop_border=crop_border)
    scorer = Scorer(conventions, metric_names(metrics), metric_weights, device)
    with showing_progress() as progress:
        sheet = score_folders(
            prediction,
            gt,
            scorer,
            inputs=inputs,
            against=against or (),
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
    protocol, metrics = sheet.scorer.protocol, sheet.metrics
    count = counted(len(sheet.gts), "image")
    print(f"{count}, protocol {protocol.name} ({protocol.description})")
    print_table(
        ("", *(metric.title for metric in metrics.values())),
        [
            (
                f"{run.location}{' (unchanged)' if role == 'inputs' else ''}",
                *(metric.show(run.scores.mean[name]) for name, metric in metrics.items()),
            )
            for role, run in sheet.runs.items()
        ],
    )
    interval = f"95% over {counted(len(set(sheet.scenes)), 'scene')}"
    for role, gaps in sheet.comparisons.items():
        rows = []
        for name, gap in gaps.items():
            metric = metrics[name]
            mean, low, high = (metric.show(value, "+") for value in (gap.mean, gap.low, gap.high))
            counts = gap.wins_and_losses(metric)
            rows.append((metric.title, mean, f"{low} to {high}", *map(str, counts)))
        if rows:
            print(f"\n{sheet.prediction.location} minus {sheet.runs[role].location}")
            print_table(("", "mean", interval, "better in", "worse in"), rows)
