from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, BadParameter, Option

from candle_cli.cli import options
from candle_cli.cli.console import print_json, print_table, say, showing_progress
from candle_cli.errors import CandleError, counted

if TYPE_CHECKING:
    from candle_cli.metrics.evaluation import Evaluation


def score(
    prediction: Annotated[
        Path, Argument(metavar="PRED", help="A folder of results, or a submission zip.")
    ],
    truth: Annotated[Path, Argument(metavar="GT", help="The folder of ground truth.")],
    metrics: Annotated[
        str | None,
        Option(
            metavar="LIST", help="Any of psnr,ssim,lpips,fid,colour. By default, the first four."
        ),
    ] = None,
    protocol: Annotated[
        Literal["ntire", "candle", "rln2"], Option(help="Whose conventions to follow.")
    ] = "ntire",
    inputs: Annotated[Path | None, Option(metavar="DIR", help="Also score doing nothing.")] = None,
    against: Annotated[
        Path | None, Option(metavar="PRED2", help="Compare with another run, image by image.")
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
    from candle_cli.metrics.evaluation import evaluate
    from candle_cli.metrics.leaderboard import describe_placing, placing
    from candle_cli.metrics.protocols import METRICS, PROTOCOLS
    from candle_cli.metrics.scorer import Scorer
    from candle_cli.runtime.files import write_csv

    names = (
        None
        if metrics is None
        else metrics.lower().replace("color", "colour").replace(",", " ").split()
    )
    if names is not None and not (names and METRICS.keys() >= set(names)):
        raise BadParameter(f"choose from {', '.join(METRICS)}", param_hint="--metrics")
    for path in filter(None, (csv, report)):
        _check_output(path)

    scorer = Scorer(PROTOCOLS[protocol], names, metric_weights, device)
    with (
        showing_progress() as progress,
        evaluate(
            prediction,
            truth,
            scorer,
            inputs=inputs,
            against=against,
            partial=partial,
            progress=progress,
        ) as evaluation,
    ):
        place = placing(track, evaluation.prediction.scores.mean) if track else None
        if csv:
            write_csv(csv, *evaluation.table())
        if report:
            from candle_cli.reports.page import write_report

            write_report(report, evaluation, describe_placing(place) if place else None)

    for name, reason in scorer.omitted.items():
        say(f"note: no {METRICS[name].title}: {reason}")
    if as_json:
        print_json(evaluation.document() | ({"track": place} if place else {}))
        return
    _print(evaluation)
    if place:
        print(f"\n{describe_placing(place)}")


def _check_output(path: Path) -> None:
    from candle_cli.imaging.images import IMAGE_SUFFIXES
    from candle_cli.runtime.files import make_output_folder

    if path.is_dir() or path.suffix.lower() in {".zip", *IMAGE_SUFFIXES}:
        raise CandleError(
            f"will not write a table or a page over {path}; name a .csv or .html file"
        )
    make_output_folder(path.parent)


def _print(evaluation: "Evaluation") -> None:
    from candle_cli.metrics.protocols import METRICS

    protocol, names = evaluation.scorer.protocol, evaluation.scorer.metrics
    count = counted(len(evaluation.truths), "image")
    print(f"{count}, protocol {protocol.name} ({protocol.description})")
    print_table(
        ("", *(METRICS[name].title for name in names)),
        [
            (
                f"{run.location}{' (unchanged)' if role == 'inputs' else ''}",
                *(METRICS[name].show(run.scores.mean[name]) for name in names),
            )
            for role, run in evaluation.runs.items()
        ],
    )
    if evaluation.differences:
        print(f"\n{evaluation.prediction.location} minus {evaluation.runs['against'].location}")
        rows = []
        for name, gap in evaluation.differences.items():
            mean, low, high = (
                METRICS[name].show(value, "+") for value in (gap.mean, gap.low, gap.high)
            )
            rows.append(
                (METRICS[name].title, mean, f"{low} to {high}", str(gap.higher), str(gap.lower))
            )
        interval = f"95% over {counted(len(set(evaluation.scenes)), 'scene')}"
        print_table(("", "mean", interval, "higher in", "lower in"), rows)
