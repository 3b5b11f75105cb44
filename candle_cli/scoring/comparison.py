"""The outcome of `candle evaluate`: the candidates in order, and how clear the winner's lead is."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from candle_cli.imaging.files import ImageFile
from candle_cli.inference.settings import InferenceSettings
from candle_cli.metrics.lookup import CHALLENGE_METRICS
from candle_cli.metrics.metric import Metric
from candle_cli.scoring.cache import TimedScores
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.scoring.split import ScoredSplit
from candle_cli.scoring.statistics import Comparison, Variant, compare, rank_sums, ranks


@dataclass(frozen=True)
class Candidate:
    """A checkpoint that was run with one choice of settings, or a folder of results."""

    name: str
    """Its label or, without one, the path that the user gave."""
    location: str
    """The checkpoint or the folder."""
    measured: TimedScores
    flags: str = ""
    """The settings that vary between candidates."""
    settings: InferenceSettings | None = None
    command: str | None = None
    """The `candle infer` command that runs it."""
    trained_on: int | None = None
    """The number of scored pairs whose ground truth was in its training data."""
    images: list[ImageFile] | None = None
    """A folder's results, in the order of the pairs."""
    weights: str | None = None
    """The checkpoint. For a folder, it is known only if `infer` made the results."""

    @property
    def title(self) -> str:
        """Candidates with the same title are seeds."""
        return f"{self.name} {self.flags}".rstrip()


@dataclass(frozen=True)
class RankedVariant:
    variant: Variant
    candidates: list[Candidate]
    """One for each seed."""
    rank: int
    rank_sum: int

    @property
    def seconds_per_image(self) -> float | None:
        times = [each.measured.seconds_per_image for each in self.candidates]
        known = [seconds for seconds in times if seconds is not None]
        return sum(known) / len(known) if known else None


@dataclass(frozen=True)
class Ranking:
    split: ScoredSplit
    scorer: Scorer
    inputs: Scores
    """The scores of the unchanged inputs."""
    candidates: Sequence[Candidate]
    recipes: dict[str, dict[str, Any]]
    """Each recipe key that differs between the checkpoints, with its value for each name."""
    failed: dict[str, str]
    """The error of each candidate that could not run, by its location and flags."""

    @property
    def metrics(self) -> list[Metric]:
        """The metrics that decide the rank: those of whole images that could be computed."""
        return [metric for metric in self.scorer.computed if not metric.region]

    @cached_property
    def rows_as_given(self) -> list[RankedVariant]:
        """A row for each title, in the order of the command's arguments."""
        groups: dict[str, list[Candidate]] = {}
        for candidate in self.candidates:
            groups.setdefault(candidate.title, []).append(candidate)
        variants = [
            Variant(title, [s.location for s in seeds], [s.measured.scores for s in seeds])
            for title, seeds in groups.items()
        ]
        sums = rank_sums([variant.mean for variant in variants], self.metrics)
        return list(map(RankedVariant, variants, groups.values(), ranks(sums), sums))

    @cached_property
    def rows(self) -> list[RankedVariant]:
        """Best first, by rank sum. Ties share a rank, and are ordered by the first metric."""
        rows = self.rows_as_given
        first = rank_sums([row.variant.mean for row in rows], self.metrics[:1])
        return [rows[i] for i in sorted(range(len(rows)), key=lambda i: (rows[i].rank, first[i]))]

    @property
    def command(self) -> str | None:
        """The command that runs the best row's first checkpoint. Folders have none."""
        return next((c.command for row in self.rows for c in row.candidates if c.command), None)

    @cached_property
    def lead(self) -> Comparison | None:
        """The winner minus the runner-up."""
        if len(self.rows) < 2:
            return None
        first, second = (row.variant for row in self.rows[:2])
        return compare(first, second, self.metrics, self.split.scenes)

    @property
    def lead_is_clear(self) -> bool | None:
        """Whether the winner is better in some metric and worse in none. None if unknown."""
        gaps = self.lead.gaps.values() if self.lead else ()
        verdicts = {gap.verdict for gap in gaps} - {"unknown"}
        return "better" in verdicts and "worse" not in verdicts if verdicts else None

    @property
    def beats_inputs(self) -> bool:
        winner, inputs = rank_sums([self.rows[0].variant.mean, self.inputs.mean], self.metrics)
        return winner < inputs

    def document(self) -> dict[str, Any]:
        """The output of `--json`."""
        gaps = self.lead.document() if self.lead else None
        return {
            "protocol": self.scorer.protocol.document(),
            "count": len(self.split.pairs),
            "scenes": len(set(self.split.scenes)),
            "native": self.split.is_native,
            "inputs": dict.fromkeys(CHALLENGE_METRICS) | self.inputs.mean,
            "rows": [self._row_document(row) for row in self.rows],
            "lead": {"clear": self.lead_is_clear, "difference": gaps} if gaps else None,
            "command": self.command,
            "omitted": self.scorer.omitted,
            "failed": [{"weights": name, "error": why} for name, why in self.failed.items()],
        }

    def _row_document(self, row: RankedVariant) -> dict[str, Any]:
        first = row.candidates[0]
        leaks = [each.trained_on for each in row.candidates if each.trained_on is not None]
        return {
            "name": row.variant.name,
            "weights": first.location,
            "settings": first.settings.document() if first.settings else None,
            "mean": dict.fromkeys(CHALLENGE_METRICS) | row.variant.mean,
            **row.variant.seeds_document(),
            "rank": row.rank,
            "rank_sum": row.rank_sum,
            "seconds_per_image": row.seconds_per_image,
            "recipe": {key: each.get(first.name) for key, each in self.recipes.items()},
            "trained_on": max(leaks, default=None),
        }
