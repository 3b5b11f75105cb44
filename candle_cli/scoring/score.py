"""`candle score`: score a folder of results, and compare it with the inputs and with other runs."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from candle_cli.data.results import (
    check_distinct,
    check_one_version,
    match_ground_truth,
    match_versions,
    scenes_of,
    select_role,
)
from candle_cli.errors import CandleError
from candle_cli.imaging.files import ImageFile, open_images
from candle_cli.imaging.io import IMAGE_SUFFIXES
from candle_cli.metrics.lookup import CHALLENGE_METRICS
from candle_cli.metrics.metric import Metric
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.scoring.leaderboard import canonical_track, placing
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.scoring.statistics import PairedDifference, paired_difference
from candle_cli.storage.files import find_files, make_output_folder, write_csv
from candle_cli.storage.records import verify_folder


@dataclass(frozen=True)
class ScoredRun:
    """One folder or zip of images. They are in the same order as the ground truth."""

    location: Path
    images: list[ImageFile]
    scores: Scores


@dataclass(frozen=True)
class ScoreSheet:
    """Everything that `candle score` measured."""

    scorer: Scorer
    gts: list[ImageFile]
    scenes: list[str]
    """The scene of each image."""
    runs: dict[str, ScoredRun]
    """The runs by role: `prediction`, then any of `against`, `against2`, ... and `inputs`."""
    comparisons: dict[str, dict[str, PairedDifference]]
    """For each `against` run and each metric, the prediction minus that run."""
    placing: dict[str, Any] | None
    """The prediction's ranks on a leaderboard, if a track was given."""

    @property
    def metrics(self) -> dict[str, Metric]:
        return self.scorer.metrics

    @property
    def prediction(self) -> ScoredRun:
        return self.runs["prediction"]

    @property
    def names(self) -> list[str]:
        return [image.name.as_posix() for image in self.prediction.images]

    def document(self) -> dict[str, Any]:
        """The output of `--json`."""
        document = {
            "protocol": self.scorer.protocol.document(),
            "count": len(self.gts),
            "scenes": len(set(self.scenes)),
            **self._scores_document("prediction"),
            "omitted": self.scorer.omitted,
        }
        document |= {
            role: self._scores_document(role) for role in ("against", "inputs") if role in self.runs
        }
        if comparisons := [
            {"location": str(self.runs[role].location)}
            | self._scores_document(role)
            | {"difference": {name: asdict(gap) for name, gap in gaps.items()}}
            for role, gaps in self.comparisons.items()
        ]:
            document |= {"difference": comparisons[0]["difference"], "comparisons": comparisons}
        return document | ({"track": self.placing} if self.placing else {})

    def _scores_document(self, role: str) -> dict[str, Any]:
        scores = self.runs[role].scores
        absent = {"psnr": None, "ssim": None, "lpips": None}
        return {
            "mean": dict.fromkeys(CHALLENGE_METRICS) | scores.mean,
            "images": [
                {"name": name, "truth": gt.name.as_posix()}
                | absent
                | {metric: values[index] for metric, values in scores.images.items()}
                for index, (name, gt) in enumerate(zip(self.names, self.gts, strict=True))
            ],
        }

    def csv_table(self) -> tuple[list[str], list[list[Any]]]:
        """A header, and one row for each image."""
        columns: dict[str, list[Any]] = {"name": self.names}
        for role, run in self.runs.items():
            prefix = "" if role == "prediction" else f"{role}_"
            for metric, values in run.scores.images.items():
                columns[prefix + metric] = ["" if math.isnan(value) else value for value in values]
        protocol = self.scorer.protocol
        options = ["luma"] if protocol.luma else []
        options += [f"crop{protocol.crop_border}"] if protocol.crop_border else []
        columns |= {
            "scene": self.scenes,
            "protocol": ["+".join([protocol.name, *options])] * len(self.scenes),
            "truth": [gt.name.as_posix() for gt in self.gts],
        }
        return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def score_folders(
    prediction: Path,
    gt: Path,
    scorer: Scorer,
    *,
    inputs: Path | None = None,
    against: Sequence[Path] = (),
    track: str | None = None,
    partial: bool = False,
    csv: Path | None = None,
    report: Path | None = None,
    progress: Progress = SILENT,
) -> ScoreSheet:
    """Pair the images by name, score them, and write the CSV file and the report if asked."""
    track = canonical_track(track) if track else None
    for path in filter(None, (csv, report)):
        _check_output(path)
    other_runs = {f"against{n if n > 1 else ''}": path for n, path in enumerate(against, 1)}
    locations = {"prediction": prediction} | other_runs | ({"inputs": inputs} if inputs else {})

    with ExitStack() as open_zips:  # The report reads images too, so zips stay open until the end.
        images, gts = _pair_images(locations, gt, open_zips, partial=partial, progress=progress)
        for each in images.values():
            scorer.check_headers(each, gts, progress)
        scorer.load()
        runs = {
            role: ScoredRun(location, images[role], scorer.score(images[role], gts, progress))
            for role, location in locations.items()
        }

        ours, scenes = runs["prediction"].scores, scenes_of(images["prediction"], gts)
        comparisons = {
            role: {
                name: paired_difference(ours.images[name], values, scenes)
                for name, values in runs[role].scores.images.items()
                if name not in scorer.omitted
            }
            for role in other_runs
        }
        place = placing(track, ours.mean) if track else None
        sheet = ScoreSheet(scorer, gts, scenes, runs, comparisons, place)
        if csv:
            write_csv(csv, *sheet.csv_table())
        if report:
            from candle_cli.scoring.score_report import write_score_report  # Imports jinja2.

            write_score_report(report, sheet)
    for name, reason in scorer.omitted.items():
        progress.notice(f"no {scorer.metrics[name].title}: {reason}")
    return sheet


def _pair_images(
    locations: dict[str, Path], gt: Path, open_zips: ExitStack, *, partial: bool, progress: Progress
) -> tuple[dict[str, list[ImageFile]], list[ImageFile]]:
    """The images of each run, and the ground truth, all in the same order."""

    def open_run(role: str) -> list[ImageFile]:
        found = open_zips.enter_context(open_images(locations[role]))
        return select_role("input" if role == "inputs" else "result", found, progress)

    has_record = _check_record(locations["prediction"], progress)
    results = open_run("prediction")
    check_distinct(results)
    _check_record(gt, progress)
    gts = match_ground_truth(results, gt, partial=partial, progress=progress)
    if "inputs" not in locations and not has_record:
        check_one_version(results, gts)
    images = {"prediction": results}
    for role, location in locations.items():
        if role != "prediction":
            _check_record(location, progress)
            others = open_run(role)
            images[role] = match_versions(
                results, others, location, partial=partial, progress=progress
            )
    return images, gts


def _check_record(location: Path, progress: Progress) -> bool:
    """Whether candle wrote this folder and left a record in it.

    An unfinished folder is an error, and files that were changed afterwards get a notice.
    """
    if location.is_dir():
        files = find_files(location, IMAGE_SUFFIXES)
    elif location.is_file() and location.suffix.lower() in IMAGE_SUFFIXES:
        files = [location]
    else:
        return False
    return bool(verify_folder(location, files, progress).records)


def _check_output(path: Path) -> None:
    if path.is_dir() or path.suffix.lower() in {".zip", *IMAGE_SUFFIXES}:
        raise CandleError(f"{path} is a folder, a zip or an image; name a .csv or .html file")
    make_output_folder(path.parent)
