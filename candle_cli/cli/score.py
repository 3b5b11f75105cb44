from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from candle_cli.cli import comparison, options
from candle_cli.cli.console import print_json, showing_progress
from candle_cli.doubts import allowing


@options.with_flags
def score(
    prediction: Annotated[
        str, Argument(metavar="PRED", help="A folder of results, or a submission zip.")
    ],
    gt: Annotated[Path, Argument(metavar="GT", help="The folder of ground truth.")],
    *,
    metrics: comparison.Metrics = None,
    protocol: comparison.ProtocolFlags,
    masks: comparison.Masks = None,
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
    report: comparison.Report = None,
    overwrite: comparison.Overwrite = False,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Score results against the ground truth: PSNR, SSIM, LPIPS and FID."""
    from candle_cli.scoring.named_paths import parse_named_path
    from candle_cli.scoring.score import score_document, score_folders
    from candle_cli.scoring.scorer import Scorer

    scorer = Scorer(
        protocol.find(), comparison.metric_names(metrics), metric_weights, device, masks
    )
    with allowing(allow), showing_progress() as progress:
        compared = score_folders(
            parse_named_path(prediction),
            gt,
            scorer,
            inputs=inputs,
            against=[parse_named_path(run) for run in against or ()],
            track=track,
            partial=partial,
            csv=csv,
            report=report,
            overwrite=overwrite,
            progress=progress,
        )
    if as_json:
        print_json(score_document(compared))
    else:
        comparison.print_comparison(compared)
