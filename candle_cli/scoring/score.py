"""`candle score`: score a folder of results, and compare it with the inputs and with other runs."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from candle_cli.data.leakage import note_seen, trained_on_by
from candle_cli.data.results import check_one_version, match_ground_truth, match_versions, scenes_of
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.metrics.lookup import CHALLENGE_METRICS
from candle_cli.metrics.metric import Metric
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.scoring.leaderboard import canonical_track, placing
from candle_cli.scoring.named_paths import NamedPath
from candle_cli.scoring.results import check_no_nested_run, open_results
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.scoring.statistics import Comparison, Variant, compare
from candle_cli.storage.files import write_csv
from candle_cli.storage.output_file import check_output_file, starts_with
from candle_cli.storage.records import require_finished, verify_folder

_CSV_HEADER = rb"name,(.*,)?scene,protocol\b"


@dataclass(frozen=True)
class ScoredRun:
    """One folder or zip of images. They are in the same order as the ground truth."""

    name: str
    """Its label or, without one, its location."""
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
    variants: dict[str, Variant]
    """The runs grouped by label, each under the role of its first seed."""
    comparisons: dict[str, Comparison]
    """The prediction's variant minus each `against` variant, by that variant's role."""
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
        # The first `against` may be a seed of the prediction.
        repeated = {"against": next(iter(self.comparisons), ""), "inputs": "inputs"}
        document |= {
            key: self._scores_document(role) for key, role in repeated.items() if role in self.runs
        }
        if comparisons := [
            {"location": str(self.runs[role].location)}
            | self._scores_document(role)
            | {"difference": comparison.document()}
            for role, comparison in self.comparisons.items()
        ]:
            document |= {"difference": comparisons[0]["difference"], "comparisons": comparisons}
        return document | ({"track": self.placing} if self.placing else {})

    def _scores_document(self, role: str) -> dict[str, Any]:
        variant = self.variants[role]
        absent = {"psnr": None, "ssim": None, "lpips": None}
        return {
            **({} if variant.name == variant.locations[0] else {"name": variant.name}),
            "mean": dict.fromkeys(CHALLENGE_METRICS) | variant.mean,
            **variant.seeds_document(),
            "images": [
                {"name": name, "truth": gt.name.as_posix()}
                | absent
                | {metric: values[index] for metric, values in variant.images.items()}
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
        columns |= {
            "scene": self.scenes,
            "protocol": [self.scorer.protocol.label] * len(self.scenes),
            "truth": [gt.name.as_posix() for gt in self.gts],
        }
        return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def score_folders(
    prediction: NamedPath,
    gt: Path,
    scorer: Scorer,
    *,
    inputs: Path | None = None,
    against: Sequence[NamedPath] = (),
    track: str | None = None,
    partial: bool = False,
    csv: Path | None = None,
    report: Path | None = None,
    progress: Progress = SILENT,
) -> ScoreSheet:
    """Pair the images by name, score them, and write the CSV file and the report if asked."""
    track = canonical_track(track) if track else None
    if csv:
        check_output_file(csv, "score", starts_with(_CSV_HEADER))
    if report:
        from candle_cli.reports.pages import check_page_path  # Imports jinja2.

        check_page_path(report)
    other_runs = {f"against{n if n > 1 else ''}": path for n, path in enumerate(against, 1)}
    given = {"prediction": prediction} | other_runs
    given |= {"inputs": NamedPath(str(inputs), str(inputs))} if inputs else {}

    with ExitStack() as open_zips:  # The report reads images too, so zips stay open until the end.
        images, gts = _pair_images(given, gt, open_zips, partial=partial, progress=progress)
        for each in images.values():
            scorer.check_headers(each, gts, progress)
        masks = scorer.find_masks(images["prediction"], gts, progress)
        scorer.load()
        runs = {
            role: ScoredRun(
                run.name, run.path, images[role], scorer.score(images[role], gts, masks, progress)
            )
            for role, run in given.items()
        }

        variants = _group_seeds(given, runs, progress)
        ours, scenes = variants["prediction"], scenes_of(images["prediction"], gts)
        comparisons = {
            role: compare(ours, other, scorer.computed, scenes)
            for role, other in variants.items()
            if role in other_runs
        }
        place = placing(track, ours.mean) if track else None
        sheet = ScoreSheet(scorer, gts, scenes, runs, variants, comparisons, place)
        if csv:
            write_csv(csv, *sheet.csv_table())
        if report:
            from candle_cli.scoring.page import write_score_report  # Imports jinja2.

            write_score_report(report, sheet, progress)
    for name, reason in scorer.omitted.items():
        progress.notice(f"no {scorer.metrics[name].title}: {reason}")
    return sheet


def _pair_images(
    given: dict[str, NamedPath],
    gt: Path,
    open_zips: ExitStack,
    *,
    partial: bool,
    progress: Progress,
) -> tuple[dict[str, list[ImageFile]], list[ImageFile]]:
    """The images of each run, and the ground truth, all in the same order."""
    folders = {
        role: open_results(run.path, open_zips, progress, "input" if role == "inputs" else "result")
        for role, run in given.items()
    }
    results = folders["prediction"].images
    require_finished(gt)
    verify_folder(gt, [image.path for image in list_images(gt)], progress)
    gts = match_ground_truth(results, gt, partial=partial, progress=progress)
    if "inputs" not in folders and not folders["prediction"].has_record:
        check_one_version(results, gts)
    if "inputs" not in folders and not folders["prediction"].is_one_run:
        check_no_nested_run(results, gts)
    images = {"prediction": results}
    for role, folder in folders.items():
        if role != "prediction":
            images[role] = match_versions(
                results, folder.images, folder.location, partial=partial, progress=progress
            )
    for role, folder in folders.items():
        note_seen(given[role].name, trained_on_by(folder.runs), gts, progress)
        if role != "inputs" and "inputs" in images:
            folder.check_inputs(images[role], images["inputs"], progress)
    return images, gts


def _group_seeds(
    given: dict[str, NamedPath], runs: dict[str, ScoredRun], progress: Progress
) -> dict[str, Variant]:
    """Runs with the same label are seeds of one variant. A run without a label stands alone."""
    groups: dict[object, list[str]] = {}
    for role, run in given.items():
        groups.setdefault(run.name if run.is_labelled else (role,), []).append(role)
    variants = {}
    for roles in groups.values():
        locations = [given[role].location for role in roles]
        variant = Variant(given[roles[0]].name, locations, [runs[role].scores for role in roles])
        variant.warn_of_copies(progress)
        variants[roles[0]] = variant
    return variants


def score_document(sheet: ScoreSheet) -> dict[str, Any]:
    """The output of `--json`."""
    return sheet.document()
