from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.command import Output, command
from candle_cli.cli.console import say_loading
from candle_cli.inference.settings import InferenceSettings
from candle_cli.runtime.progress import Progress
from candle_cli.scoring.settings import EvaluateOptions


@command
def evaluate(
    progress: Progress,
    candidates: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]PATH...",
            help="Checkpoints, bundled names, run folders, or folders of results. "
            "Those with one NAME are seeds, as in NAME='runs/a-*'.",
        ),
    ],
    data: Annotated[Path, Option(metavar="DIR", help="A data set, raw or prepared.")],
    chosen: EvaluateOptions,
    choices: list[InferenceSettings],
    assets: Assets,
    cost_size: options.CostSize = options.DEFAULT_COST_SIZE,
    device: options.Device = "auto",
    metric_weights: options.MetricWeights = None,
) -> Output:
    """Rank checkpoints and folders of results on a split, and write a paper's table."""
    from candle_cli.scoring.named_paths import parse_named_paths
    from candle_cli.scoring.scorer import Scorer

    given = parse_named_paths(candidates)
    say_loading("the models")
    from candle_cli.scoring.evaluate import rank_candidates, ranking_document
    from candle_cli.scoring.text import terminal_lines

    scorer = Scorer(chosen, metric_weights, device, needs_all=True)
    ranking = rank_candidates(given, data, choices, scorer, assets, chosen, cost_size, progress)
    errors = [f"{source.label}: {error}" for source, error in ranking.failed]
    return Output(ranking_document(ranking), terminal_lines(ranking), errors)
