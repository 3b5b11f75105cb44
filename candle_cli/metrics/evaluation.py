"""A run's scores, beside those of doing nothing and of another run."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from candle_cli.data.matching import check_distinct, match_alike, match_truths, only, scenes_of
from candle_cli.data.pictures import Picture, open_pictures
from candle_cli.metrics.protocols import CHALLENGE_METRICS
from candle_cli.metrics.scorer import Scorer, Scores
from candle_cli.metrics.statistics import Difference, paired_difference
from candle_cli.runtime.progress import SILENT, Progress


@dataclass(frozen=True)
class Run:
    location: Path
    pictures: list[Picture]
    scores: Scores


@dataclass(frozen=True)
class Evaluation:
    scorer: Scorer
    truths: list[Picture]
    scenes: list[str]
    runs: dict[str, Run]
    """`prediction`, and perhaps `against` and `inputs`. Their pictures line up with the truths."""
    differences: dict[str, Difference]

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
            "count": len(self.truths),
            "scenes": len(set(self.scenes)),
            **self._scores_document(self.prediction.scores),
            "omitted": self.scorer.omitted,
        }
        document |= {
            role: self._scores_document(run.scores)
            for role, run in self.runs.items()
            if role != "prediction"
        }
        if "against" in self.runs:
            document["difference"] = {name: asdict(gap) for name, gap in self.differences.items()}
        return document

    def _scores_document(self, scores: Scores) -> dict[str, Any]:
        absent = {"psnr": None, "ssim": None, "lpips": None}
        return {
            "mean": dict.fromkeys(CHALLENGE_METRICS) | scores.mean,
            "images": [
                {"name": name}
                | absent
                | {metric: values[index] for metric, values in scores.images.items()}
                for index, name in enumerate(self.names)
            ],
        }

    def table(self) -> tuple[list[str], list[list[Any]]]:
        """A header, and one row for each image."""
        columns: dict[str, list[Any]] = {"name": self.names}
        for role, run in self.runs.items():
            prefix = "" if role == "prediction" else f"{role}_"
            for metric, values in run.scores.images.items():
                columns[prefix + metric] = [value if value == value else "" for value in values]
        columns |= {
            "scene": self.scenes,
            "protocol": [self.scorer.protocol.name] * len(self.scenes),
        }
        return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


@contextmanager
def evaluate(
    prediction: Path,
    truth: Path,
    scorer: Scorer,
    *,
    inputs: Path | None = None,
    against: Path | None = None,
    partial: bool = False,
    progress: Progress = SILENT,
) -> Iterator[Evaluation]:
    """Within the block, the pictures can still be read, also from a zip."""
    with ExitStack() as stack:
        pictures = only("input", stack.enter_context(open_pictures(prediction)))
        check_distinct(pictures)
        truths = match_truths(pictures, truth, partial=partial)
        sets = {"prediction": (prediction, pictures)}
        for role, location in (("against", against), ("inputs", inputs)):
            if location:
                others = only("input", stack.enter_context(open_pictures(location)))
                sets[role] = (location, match_alike(pictures, others, location, partial=partial))
        for _, matched in sets.values():
            scorer.check(matched, truths)
        scorer.load_networks()

        runs = {
            role: Run(location, matched, scorer.score(matched, truths, progress))
            for role, (location, matched) in sets.items()
        }
        scenes = scenes_of(pictures, truths)
        differences = {
            name: paired_difference(runs["prediction"].scores.images[name], values, scenes)
            for name, values in (runs["against"].scores.images.items() if against else ())
            if name not in scorer.omitted
        }
        yield Evaluation(scorer, truths, scenes, runs, differences)
