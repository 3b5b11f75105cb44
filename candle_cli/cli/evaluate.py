from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, get_args

from typer import Argument, BadParameter, Exit, Option

from candle_cli.checkpoints.assets import Assets
from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, say, say_loading, showing_progress
from candle_cli.cli.score import CropBorder, GtMean, Luma, Masks, ProtocolName, metric_names
from candle_cli.errors import CandleError

if TYPE_CHECKING:
    from candle_cli.inference.settings import InferenceSettings
    from candle_cli.scoring.comparison import Ranking

_SHOWN_DIFFERENCES = 15


def evaluate(
    candidates: Annotated[
        list[str],
        Argument(
            metavar="[NAME=]PATH...",
            help="Checkpoints, bundled names, run folders, or folders of results. "
            "Those with one NAME are seeds.",
        ),
    ],
    data: Annotated[Path, Option(metavar="DIR", help="A data set, raw or prepared.")],
    split: Annotated[
        Literal["val", "test", "all"],
        Option(help="The split to score. val is the one that training uses."),
    ] = "val",
    metrics: Annotated[
        str | None,
        Option(metavar="LIST", help="The metrics to rank by. By default, psnr,ssim,lpips,fid."),
    ] = None,
    protocol: ProtocolName = "ntire",
    luma: Luma = False,
    crop_border: CropBorder = 0,
    gt_mean: GtMean = False,
    masks: Masks = None,
    mode: Annotated[
        list[str] | None,
        Option(metavar="M", help=f"{', '.join(get_args(options.ModeName))}. May be repeated."),
    ] = None,
    tta: Annotated[
        list[str] | None, Option(metavar="T", help="none, flips or d4. May be repeated.")
    ] = None,
    working_size: Annotated[
        list[str] | None, Option(metavar="WxH|native", help="As for infer. May be repeated.")
    ] = None,
    tile: Annotated[
        int | None, Option(min=16, metavar="N", help="Tile side. By default, the checkpoint's.")
    ] = None,
    precision: Annotated[
        Literal["auto", "fp32", "bf16", "fp16"],
        Option(help="auto is mixed precision on CUDA, and fp32 elsewhere."),
    ] = "auto",
    device: options.Device = "auto",
    code: options.Code = None,
    encoder_weights: options.EncoderWeights = None,
    depth_model: options.DepthModel = None,
    metric_weights: options.MetricWeights = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Ignore the cached scores of earlier runs.")
    ] = False,
    table: Annotated[
        Path | None, Option(metavar="FILE", help="Write a paper's table: .tex, .md or .csv.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write the ranking as an HTML page.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Rank checkpoints and folders of results on a split, and write a paper's table."""
    from candle_cli.metrics.protocols import find_protocol
    from candle_cli.reports.pages import check_page_path
    from candle_cli.scoring.named_paths import parse_named_path
    from candle_cli.scoring.table import check_table_path

    lists = {"mode": mode, "tta": tta, "working_size": working_size}
    choices = _combinations(lists, {"tile": tile, "precision": precision})
    names = metric_names(metrics)
    given = [parse_named_path(each) for each in candidates]
    if table:
        check_table_path(table)
    if report:
        check_page_path(report)

    say_loading("the models")
    from candle_cli.scoring.evaluate import EvaluationOptions, rank_candidates

    chosen = EvaluationOptions(
        split=split,
        metrics=names,
        protocol=find_protocol(protocol, luma=luma, crop_border=crop_border, gt_mean=gt_mean),
        masks=masks,
        device=device,
        metric_weights=metric_weights,
        assets=Assets(encoder_weights, depth_model, code or ()),
        reuse=not overwrite,
        table=table,
        report=report,
    )
    with showing_progress() as progress:
        ranking = rank_candidates(given, data, choices, chosen, progress)

    for name, reason in ranking.scorer.omitted.items():
        say(f"note: ranked without {ranking.scorer.metrics[name].title}: {reason}")
    for title, problem in ranking.failed.items():
        say(f"error: {title}: {problem}")
    if as_json:
        print_json(ranking.document())
    else:
        _print_ranking(ranking)
    if ranking.failed:
        raise Exit(1)


def _combinations(
    lists: dict[str, list[str] | None], fixed: dict[str, object]
) -> list["InferenceSettings"]:
    """The settings for each distinct combination of the repeated flags."""
    from candle_cli.inference.settings import InferenceSettings

    given = {key: values for key, values in lists.items() if values}
    documents = (fixed | dict(zip(given, each, strict=True)) for each in product(*given.values()))
    try:
        return list(dict.fromkeys(InferenceSettings.parse(each, "flags") for each in documents))
    except CandleError as error:
        raise BadParameter(str(error).removeprefix("flags: ")) from error


def _print_ranking(ranking: "Ranking") -> None:
    from candle_cli.scoring import ranking_report as report

    print(report.heading(ranking))
    print_table(*report.scores_table(ranking))
    header, rows = report.recipes_table(ranking)
    if rows:
        print()
        print_table(header, rows[:_SHOWN_DIFFERENCES])
        if rows[_SHOWN_DIFFERENCES:]:
            print(f"and {len(rows) - _SHOWN_DIFFERENCES} more, which --report and --json list")
    if (lead := report.lead_table(ranking)).rows:
        print()
        print_table(*lead)
    command = ["To run the best checkpoint:", ranking.command] if ranking.command else []
    if lines := [*report.verdicts(ranking), *command]:
        print("", *lines, sep="\n")
