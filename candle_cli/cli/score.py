from pathlib import Path
from typing import Annotated

from typer import Argument

from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.runtime.progress import Progress
from candle_cli.scoring.settings import ScoreOptions


@command
def score(
    progress: Progress,
    prediction: Annotated[
        str, Argument(metavar="PRED", help="A folder of results, or a submission zip.")
    ],
    gt: Annotated[Path, Argument(metavar="GT", help="The folder of ground truth.")],
    chosen: ScoreOptions,
    metric_weights: options.MetricWeights = None,
    device: options.Device = "auto",
) -> Output:
    """Score results against the ground truth: PSNR, SSIM, LPIPS and FID."""
    from candle_cli.scoring.score import score_document, score_folders
    from candle_cli.scoring.scorer import Scorer
    from candle_cli.scoring.text import terminal_lines

    scorer = Scorer(chosen, metric_weights, device)
    comparison = score_folders(prediction, gt, scorer, chosen, progress)
    return Output(score_document(comparison), terminal_lines(comparison))
