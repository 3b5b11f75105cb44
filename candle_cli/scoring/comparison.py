"""The outcome of `score` and of `evaluate`: rows of scores, their ranks and their differences."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from candle_cli.imaging.files import ImageFile
from candle_cli.metrics.metric import Metric
from candle_cli.scoring.marks import footnotes
from candle_cli.scoring.recipe_differences import compare_recipes
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.scoring.sources import ScoredImages, Source
from candle_cli.scoring.statistics import (
    Gap,
    mean_and_std,
    paired_gap,
    rank_sums,
    ranks,
    seed_margin,
)


@dataclass(frozen=True, eq=False)
class Run:
    """One source, scored."""

    source: Source
    scores: Scores
    seconds: float | None = None
    """The median for an image, so that the GPU's warm-up does not count against the first run."""
    trained_on: int = 0
    marks: Sequence[str] = ()
    """What must be said wherever these scores appear."""
    results: Sequence[ImageFile] = ()
    """Its images. Those of a checkpoint are kept only for a page."""

    def is_same_seed(self, other: "Run") -> bool:
        shared = self.source.fingerprints & other.source.fingerprints
        return bool(shared) or repr(self.scores) == repr(other.scores)


@dataclass(frozen=True, eq=False)
class Row:
    """One variant: the runs that were given one name. They are its seeds."""

    seeds: Sequence[Run]

    @property
    def source(self) -> Source:
        return self.seeds[0].source

    @property
    def label(self) -> str:
        return self.source.label

    @property
    def locations(self) -> list[str]:
        return [seed.source.given.location for seed in self.seeds]

    @property
    def marks(self) -> list[str]:
        return list(dict.fromkeys(mark for seed in self.seeds for mark in seed.marks))

    @property
    def seconds(self) -> float | None:
        times = [seed.seconds for seed in self.seeds if seed.seconds is not None]
        return mean_and_std(times)[0] if times else None

    def values(self, metric: str) -> list[float]:
        """The score of each seed."""
        return [seed.scores.mean[metric] for seed in self.seeds]

    @cached_property
    def mean(self) -> dict[str, float]:
        return {name: mean_and_std(self.values(name))[0] for name in self.seeds[0].scores.mean}

    @cached_property
    def std(self) -> dict[str, float]:
        return {name: mean_and_std(self.values(name))[1] for name in self.mean}

    @cached_property
    def images(self) -> dict[str, list[float]]:
        """The values of each image, averaged over the seeds."""
        return {
            name: np.mean([seed.scores.images[name] for seed in self.seeds], 0).tolist()
            for name in self.seeds[0].scores.images
        }

    def show(self, metric: Metric) -> str:
        mean, std = self.mean[metric.name], self.std[metric.name]
        return metric.show(mean) + ("" if math.isnan(std) else f" ± {metric.show(std)}")

    def document(self) -> dict[str, Any]:
        """The keys that a row has in the JSON of both commands."""
        seeds = [
            {"location": seed.source.given.location, "mean": seed.scores.mean}
            for seed in self.seeds
        ]
        return {
            "mean": self.mean,
            **({"std": self.std, "seeds": seeds} if len(seeds) > 1 else {}),
            "trained_on": max(seed.trained_on for seed in self.seeds),
            "marks": self.marks,
        }


@dataclass(frozen=True)
class Difference:
    """The first row minus the second, in each metric that has a value for each image."""

    first: Row
    second: Row
    gaps: dict[str, Gap]
    comparisons: int = 1
    """The number of differences that the intervals are corrected for."""

    @property
    def covers_seeds(self) -> bool:
        return len(self.first.seeds) + len(self.second.seeds) > 2

    @property
    def is_clear_lead(self) -> bool | None:
        """Whether the first is better in some metric and worse in none. None if unknown."""
        verdicts = {gap.verdict for gap in self.gaps.values()} - {"unknown"}
        return "better" in verdicts and "worse" not in verdicts if verdicts else None

    def document(self) -> dict[str, Any]:
        covers = ["scenes", "seeds"] if self.covers_seeds else ["scenes"]
        return {
            name: gap._asdict() | {"covers": covers, "comparisons": self.comparisons}
            for name, gap in self.gaps.items()
        }


@dataclass(frozen=True)
class Comparison:
    """Several rows, scored on the same images. The first of `shown` is set against the others."""

    images: ScoredImages
    scorer: Scorer
    runs: list[Run]
    rows: list[Row]
    """Both are in the order of the command's arguments."""
    inputs: Row | None
    """The unchanged inputs. They are never ranked."""
    failed: list[tuple[Source, str]]
    """Each source that could not run, and its error."""
    is_ranked: bool
    overridden: Sequence[str]
    """The checks that failed in this command, and were allowed."""
    placing: dict[str, Any] | None = None
    """The first row's ranks on a leaderboard, if a track was given."""
    baseline: Row | None = None
    """The row that a ranking sets every other row against."""

    @property
    def scenes(self) -> int:
        return len(set(self.images.scenes))

    @property
    def metrics(self) -> list[Metric]:
        """The metrics that decide a rank: those of whole images that could be computed."""
        return [metric for metric in self.scorer.computed if not metric.region]

    @cached_property
    def rank_sums(self) -> dict[Row, int]:
        sums = rank_sums([row.mean for row in self.rows], self.metrics)
        return dict(zip(self.rows, sums, strict=True))

    @cached_property
    def ranks(self) -> dict[Row, int]:
        return dict(zip(self.rows, ranks(list(self.rank_sums.values())), strict=True))

    @cached_property
    def shown(self) -> list[Row]:
        """The rows as given or, in a ranking, best first. The first metric orders a tie."""
        if not self.is_ranked:
            return self.rows
        first = self.metrics[0]
        sign = -1 if first.higher_is_better else 1
        return sorted(self.rows, key=lambda row: (self.ranks[row], sign * row.mean[first.name]))

    def difference(self, first: Row, second: Row, comparisons: int = 1) -> Difference:
        # The same checkpoints under other settings are paired seed by seed.
        is_paired, gaps = first.locations == second.locations, {}
        for metric in self.metrics if self.is_ranked else self.scorer.computed:
            if metric.per_image:
                name = metric.name
                margin = seed_margin(
                    first.values(name),
                    second.values(name),
                    is_paired=is_paired,
                    comparisons=comparisons,
                )
                values = first.images[name], second.images[name]
                gaps[name] = paired_gap(*values, self.images.scenes, metric, margin, comparisons)
        return Difference(first, second, gaps, comparisons)

    @cached_property
    def differences(self) -> list[Difference]:
        """Each row minus the baseline. Without one, a ranking's lead, or the first minus each."""
        if self.is_ranked and not self.baseline:
            return [self.lead] if self.lead else []
        first, *others = self.shown
        pairs = [(first, row) for row in others]
        if self.baseline:
            pairs = [(row, self.baseline) for row in self.shown if row is not self.baseline]
        return [self.difference(*pair, len(pairs)) for pair in pairs]

    @cached_property
    def lead(self) -> Difference | None:
        """The first row minus the second."""
        return self.difference(self.shown[0], self.shown[1]) if self.shown[1:] else None

    def against_baseline(self, row: Row) -> Difference | None:
        return next((d for d in self.differences if self.baseline and d.first is row), None)

    @property
    def checkpoints(self) -> list[Source]:
        return [
            seed.source for row in self.shown for seed in row.seeds if seed.source.is_checkpoint
        ]

    @cached_property
    def recipes(self) -> dict[str, dict[str, Any]]:
        """Each recipe key that differs between the checkpoints, with its value for each label."""
        return compare_recipes(self.checkpoints)

    @property
    def command(self) -> str | None:
        """The command that runs the best checkpoint. Folders have none."""
        return self.checkpoints[0].command if self.checkpoints else None

    @property
    def notes(self) -> list[str]:
        """The lines that every table and page must show with the scores."""
        return [
            *footnotes(((row.label, row.marks) for row in self.rows), self.overridden),
            *self.images.notes,
            *(
                f"{row.label} used test-time augmentation: {row.source.tta}."
                for row in self.rows
                if row.source.tta != "none" and row.source.tta not in row.source.flags
            ),
            *(f"{source.label} failed, and is not ranked." for source, _ in self.failed),
        ]

    def document(self) -> dict[str, Any]:
        """The keys that the JSON of both commands has."""
        stored = (check for run in self.runs for check in run.source.lineage.allowed)
        return {
            "protocol": self.scorer.protocol.document(),
            "count": len(self.images.gts),
            "scenes": self.scenes,
            "omitted": self.scorer.omitted,
            "allowed": sorted({*self.overridden, *stored}),
            "notes": self.notes,
        }
