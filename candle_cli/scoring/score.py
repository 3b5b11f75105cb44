"""What `candle score` does: score folders of results, and write the table and the page."""

import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from candle_cli.errors import CandleError
from candle_cli.imaging.images import IMAGE_SUFFIXES
from candle_cli.metrics.evaluation import Evaluation, evaluate
from candle_cli.metrics.lookup import MetricLike, split_names
from candle_cli.metrics.protocols import find_protocol
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.scoring.leaderboard import LEADERBOARDS, describe_placing, placing
from candle_cli.scoring.scorer import Scorer
from candle_cli.storage.files import make_output_folder, to_json, write_csv

PathLike: TypeAlias = str | os.PathLike[str]


def score(
    prediction: PathLike,
    truth: PathLike,
    *,
    metrics: str | Iterable[MetricLike] | None = None,
    protocol: str = "ntire",
    luma: bool = False,
    crop_border: int = 0,
    inputs: PathLike | None = None,
    against: PathLike | Sequence[PathLike] = (),
    track: str | None = None,
    partial: bool = False,
    metric_weights: PathLike | None = None,
    device: str = "auto",
    csv: PathLike | None = None,
    report: PathLike | None = None,
    progress: Progress = SILENT,
) -> dict[str, Any]:
    """Score a folder or a zip of results against a folder of truths.

    Returns the document of `candle score --json`, in which a value that is infinite or was not
    computed is None. The arguments are that command's flags. `metrics` may also hold functions of
    two float32 RGB arrays.
    """
    weights = metric_weights or os.environ.get("CANDLE_METRIC_WEIGHTS")
    scorer = Scorer(
        find_protocol(protocol, luma=luma, crop_border=crop_border),
        split_names(metrics) if isinstance(metrics, str) else metrics,
        _path(weights),
        device,
    )
    rivals = [against] if isinstance(against, str | os.PathLike) else against
    _, document = score_folders(
        Path(prediction),
        Path(truth),
        scorer,
        inputs=_path(inputs),
        against=[Path(rival) for rival in rivals],
        track=track,
        partial=partial,
        csv=_path(csv),
        report=_path(report),
        progress=progress,
    )
    return dict(json.loads(to_json(document)))


def score_folders(
    prediction: Path,
    gt: Path,
    scorer: Scorer,
    *,
    track: str | None,
    csv: Path | None,
    report: Path | None,
    progress: Progress,
    **comparing: Any,
) -> tuple[Evaluation, dict[str, Any]]:
    """The evaluation, and its JSON document. `comparing` goes to `evaluate`."""
    if track and track not in LEADERBOARDS:
        raise CandleError(f"{track} is no track; choose from {', '.join(LEADERBOARDS)}")
    for path in filter(None, (csv, report)):
        _check_output(path)
    with evaluate(prediction, gt, scorer, progress=progress, **comparing) as evaluation:
        place = placing(track, evaluation.prediction.scores.mean) if track else None
        if csv:
            write_csv(csv, *evaluation.table())
        if report:
            from candle_cli.scoring.score_report import write_report

            write_report(report, evaluation, describe_placing(place) if place else None)
    for name, reason in scorer.omitted.items():
        progress.notice(f"no {scorer.metrics[name].title}: {reason}")
    return evaluation, evaluation.document() | ({"track": place} if place else {})


def _path(location: PathLike | None) -> Path | None:
    return Path(location) if location else None


def _check_output(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() in {".zip", *IMAGE_SUFFIXES}:
        raise CandleError(
            f"will not write a table or a page over {path}; name a .csv or .html file"
        )
    make_output_folder(path.parent)
