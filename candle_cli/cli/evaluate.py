from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.comparison import print_comparison
from candle_cli.cli.console import print_json, say, say_loading, showing_progress
from candle_cli.doubts import allowing
from candle_cli.inference.settings import InferenceSettings
from candle_cli.scoring.settings import ScoringSettings


@options.with_flags
def evaluate(
    candidates: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]PATH...",
            help="Checkpoints, bundled names, run folders, or folders of results. "
            "Those with one NAME are seeds.",
        ),
    ],
    *,
    data: Annotated[Path, Option(metavar="DIR", help="A data set, raw or prepared.")],
    split: Annotated[
        Literal["val", "test", "all"],
        Option(help="The split to score. val is the one that training uses."),
    ] = "val",
    settings: ScoringSettings,
    choices: list[InferenceSettings],
    device: options.Device = "auto",
    code: options.Code = None,
    encoder_weights: options.EncoderWeights = None,
    depth_model: options.DepthModel = None,
    metric_weights: options.MetricWeights = None,
    table: Annotated[
        Path | None, Option(metavar="FILE", help="Write a paper's table: .tex, .md or .csv.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write the scores as a web page.")
    ] = None,
    overwrite: Annotated[
        bool,
        Option("--overwrite", help="Ignore cached scores, and replace an edited table or page."),
    ] = False,
    allow: options.Allow = None,
    as_json: options.Json = False,
) -> None:
    """Rank checkpoints and folders of results on a split, and write a paper's table."""
    from candle_cli.scoring.named_paths import parse_named_path
    from candle_cli.scoring.scorer import Scorer

    given = [parse_named_path(each) for each in candidates]
    say_loading("the models")
    from candle_cli.scoring.evaluate import rank_candidates, ranking_document

    with allowing(allow), showing_progress() as progress:
        ranking = rank_candidates(
            given,
            data,
            choices,
            Scorer(settings, metric_weights, device, needs_all=True),
            split=split,
            assets=Assets(encoder_weights, depth_model, code or ()),
            table=table,
            report=report,
            overwrite=overwrite,
            progress=progress,
        )
    for source, error in ranking.failed:
        say(f"error: {source.label}: {error}")
    if as_json:
        print_json(ranking_document(ranking))
    else:
        print_comparison(ranking)
    if ranking.failed:
        raise Exit(1)
