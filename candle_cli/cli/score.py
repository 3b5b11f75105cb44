from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from candle_cli.cli import options
from candle_cli.cli.comparison import print_comparison
from candle_cli.cli.console import print_json, showing_progress
from candle_cli.doubts import allowing
from candle_cli.scoring.settings import ScoringSettings


@options.with_flags
def score(
    prediction: Annotated[
        str, Argument(metavar="PRED", help="A folder of results, or a submission zip.")
    ],
    gt: Annotated[Path, Argument(metavar="GT", help="The folder of ground truth.")],
    *,
    settings: ScoringSettings,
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
        Path | None, Option(metavar="FILE.html", help="Write the scores as a web page.")
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace a file that you edited, or candle did not write.")
    ] = False,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Score results against the ground truth: PSNR, SSIM, LPIPS and FID."""
    from candle_cli.scoring.named_paths import parse_named_path
    from candle_cli.scoring.score import score_document, score_folders
    from candle_cli.scoring.scorer import Scorer

    with allowing(allow), showing_progress() as progress:
        compared = score_folders(
            parse_named_path(prediction),
            gt,
            Scorer(settings, metric_weights, device),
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
        print_comparison(compared)
