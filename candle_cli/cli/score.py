from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, showing_progress
from candle_cli.errors import CandleError, counted

if TYPE_CHECKING:
    from candle_cli.metrics.evaluation import Evaluation


def score(
    prediction: Annotated[
        Path, Argument(metavar="PRED", help="A folder of results, or a submission zip.")
    ],
    gt: Annotated[Path, Argument(metavar="GT", help="The folder of ground truth.")],
    metrics: Annotated[
        str | None,
        Option(
            metavar="LIST",
            help="Any of psnr,ssim,lpips,fid,colour, and your own FILE.py:NAME. "
            "By default, the first four.",
        ),
    ] = None,
    protocol: Annotated[
        Literal["ntire", "candle", "rln2"], Option(help="Whose conventions to follow.")
    ] = "ntire",
    luma: Annotated[bool, Option("--luma", help="Take PSNR and SSIM on the Y of YCbCr.")] = False,
    crop_border: Annotated[
        int, Option(min=0, metavar="N", help="Leave out N pixels on each side.")
    ] = 0,
    inputs: Annotated[Path | None, Option(metavar="DIR", help="Also score doing nothing.")] = None,
    against: Annotated[
        list[Path] | None,
        Option(metavar="PRED2", help="Compare with another run, image by image. May be repeated."),
    ] = None,
    track: Annotated[
        Literal["color", "white"] | None, Option(help="Place the scores on a 2026 leaderboard.")
    ] = None,
    partial: Annotated[
        bool, Option("--partial", help="Allow truths that have no prediction.")
    ] = False,
    metric_weights: options.MetricWeights = None,
    device: options.Device = "auto",
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write one row for each image.")
    ] = None,
    report: Annotated[
        Path | None, Option(metavar="FILE.html", help="Write a self-contained page.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Score results against the truth: PSNR, SSIM, LPIPS and FID."""
    from candle_cli.metrics.protocols import find_protocol
    from candle_cli.scoring.leaderboard import describe_placing
    from candle_cli.scoring.score import score_folders
    from candle_cli.scoring.scorer import Scorer

    conventions = find_protocol(protocol, luma=luma, crop_border=crop_border)
    scorer = Scorer(conventions, metric_names(metrics), metric_weights, device)
    with showing_progress() as progress:
        evaluation, document = score_folders(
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
        print_json(document)
        return
    _print(evaluation)
    if track:
        print(f"\n{describe_placing(document['track'])}")


def metric_names(text: str | None) -> list[str] | None:
    """The value of `--metrics` as a list. An unknown name is wrong usage."""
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


def _print(evaluation: "Evaluation") -> None:
    protocol, metrics = evaluation.scorer.protocol, evaluation.metrics
    count = counted(len(evaluation.gts), "image")
    print(f"{count}, protocol {protocol.name} ({protocol.description})")
    print_table(
        ("", *(metric.title for metric in metrics.values())),
        [
            (
                f"{run.location}{' (unchanged)' if role == 'inputs' else ''}",
                *(metric.show(run.scores.mean[name]) for name, metric in metrics.items()),
            )
            for role, run in evaluation.runs.items()
        ],
    )
    interval = f"95% over {counted(len(set(evaluation.scenes)), 'scene')}"
    for role, gaps in evaluation.comparisons.items():
        rows = []
        for name, gap in gaps.items():
            metric = metrics[name]
            mean, low, high = (metric.show(value, "+") for value in (gap.mean, gap.low, gap.high))
            counts = (gap.higher, gap.lower) if metric.higher_is_better else (gap.lower, gap.higher)
            rows.append((metric.title, mean, f"{low} to {high}", *map(str, counts)))
        if rows:
            print(f"\n{evaluation.prediction.location} minus {evaluation.runs[role].location}")
            print_table(("", "mean", interval, "better in", "worse in"), rows)
