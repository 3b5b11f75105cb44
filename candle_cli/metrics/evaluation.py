"""A run's scores, beside those of doing nothing and of other runs."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from candle_cli.data.matching import (
    check_distinct,
    check_one_version,
    choose,
    match_alike,
    match_truths,
    scenes_of,
)
from candle_cli.data.pictures import Picture, open_pictures
from candle_cli.imaging.images import IMAGE_SUFFIXES
from candle_cli.metrics.builtin import CHALLENGE_METRICS
from candle_cli.metrics.metric import Metric
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.scoring.statistics import Difference, paired_difference
from candle_cli.storage.files import find_files
from candle_cli.storage.folder_record import inspect_folder


@dataclass(frozen=True)
class Run:
    location: Path
    pictures: list[Picture]
    scores: Scores


@dataclass(frozen=True)
class Evaluation:
    scorer: Scorer
    gts: list[Picture]
    scenes: list[str]
    runs: dict[str, Run]
    """`prediction`, then any of `against`, `against2`, ... and `inputs`. Their pictures line up
    with the truths."""
    comparisons: dict[str, dict[str, Difference]]
    """For each `against` run and each metric, the prediction minus that run."""

    @property
    def metrics(self) -> dict[str, Metric]:
        return self.scorer.metrics

    @property
    def prediction(self) -> Run:
        return self.runs["prediction"]

    @property
    def names(self) -> list[str]:
        return [picture.name.as_posix() for picture in self.prediction.pictures]

    def document(self) -> dict[str, Any]:
        protocol = self.scorer.protocol
        document = {
            "protocol": asdict(protocol) | {"description": protocol.description},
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
        return document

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

    def table(self) -> tuple[list[str], list[list[Any]]]:
        """A header, and one row for each image."""
        columns: dict[str, list[Any]] = {"name": self.names}
        for role, run in self.runs.items():
            prefix = "" if role == "prediction" else f"{role}_"
            for metric, values in run.scores.images.items():
                columns[prefix + metric] = [value if value == value else "" for value in values]
        protocol = self.scorer.protocol
        options = ["luma"] * protocol.luma + [f"crop{protocol.crop_border}"] * bool(
            protocol.crop_border
        )
        columns |= {
            "scene": self.scenes,
            "protocol": ["+".join([protocol.name, *options])] * len(self.scenes),
            "truth": [gt.name.as_posix() for gt in self.gts],
        }
        return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def _inspect(location: Path, progress: Progress) -> bool:
    """Refuse an unfinished folder, and name its changed files. True if it has a record."""
    if location.is_dir():
        files = find_files(location, IMAGE_SUFFIXES)
    elif location.is_file() and location.suffix.lower() in IMAGE_SUFFIXES:
        files = [location]
    else:
        return False
    return bool(inspect_folder(location, files, progress).records)


@contextmanager
def evaluate(
    prediction: Path,
    gt: Path,
    scorer: Scorer,
    *,
    inputs: Path | None = None,
    against: Sequence[Path] = (),
    partial: bool = False,
    progress: Progress = SILENT,
) -> Iterator[Evaluation]:
    """Within the block, the pictures can still be read, also from a zip."""
    rivals = {f"against{n if n > 1 else ''}": path for n, path in enumerate(against, 1)}
    with ExitStack() as stack:

        def take(role: str, location: Path) -> tuple[list[Picture], bool]:
            """The pictures of a role, and whether a record of ours says what they are."""
            is_recorded = _inspect(location, progress)
            return choose(role, stack.enter_context(open_pictures(location)), progress), is_recorded

        pictures, is_recorded = take("result", prediction)
        check_distinct(pictures)
        _inspect(gt, progress)
        gts = match_truths(pictures, gt, partial=partial, progress=progress)
        if not (inputs or is_recorded):
            check_one_version(pictures, gts)
        sets = {"prediction": (prediction, pictures)}
        for role, location in (rivals | ({"inputs": inputs} if inputs else {})).items():
            others, _ = take("input" if role == "inputs" else "result", location)
            alike = match_alike(pictures, others, location, partial=partial, progress=progress)
            sets[role] = (location, alike)
        for _, matched in sets.values():
            scorer.check(matched, gts, progress)
        scorer.load()

        runs = {
            role: Run(location, matched, scorer.score(matched, gts, progress))
            for role, (location, matched) in sets.items()
        }
        scenes = scenes_of(pictures, gts)
        comparisons = {
            role: {
                name: paired_difference(runs["prediction"].scores.images[name], values, scenes)
                for name, values in runs[role].scores.images.items()
                if name not in scorer.omitted
            }
            for role in rivals
        }
        yield Evaluation(scorer, gts, scenes, runs, comparisons)
