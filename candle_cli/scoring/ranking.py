"""The outcome of `candle evaluate`: the candidates in order, and how clear the winner's lead is."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from candle_cli.data.pairs import Pair
from candle_cli.inference.settings import InferenceSettings
from candle_cli.metrics.lookup import CHALLENGE_METRICS
from candle_cli.metrics.metric import Metric
from candle_cli.runtime.settings import differences
from candle_cli.scoring.cache import TimedScores
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.scoring.statistics import PairedDifference, paired_difference, rank_sums, ranks

MIN_SCENES = 6
"""With fewer scenes, one of two equal models wins them all more than 5% of the time."""


@dataclass(frozen=True)
class ScoredSplit:
    """The pairs that all candidates are scored on."""

    data: Path
    pairs: list[Pair]

    @property
    def is_native(self) -> bool:
        """False if the original images of a prepared data set are gone, and copies are scored."""
        return not any(pair.is_copy for pair in self.pairs)

    @property
    def scenes(self) -> list[str]:
        return [pair.scene for pair in self.pairs]


@dataclass(frozen=True)
class Candidate:
    """A checkpoint, run with one choice of settings."""

    weights: str
    title: str
    """The weights, and the settings that vary between candidates."""
    settings: InferenceSettings
    command: str
    """The `candle infer` command that runs it."""
    measured: TimedScores
    trained_on: int
    """The number of scored pairs ownerse ground truth was in its training data."""

    @property
    def mean(self) -> dict[str, float]:
        return self.measured.scores.mean


@dataclass(frozen=True)
class RankedCandidate:
    candidate: Candidate
    rank: int
    rank_sum: int


@dataclass(frozen=True)
class Lead:
    """The winner minus the runner-up, in one metric."""

    metric: Metric
    gap: PairedDifference
    verdict: str
    """One of `better`, `worse`, `within noise` and `unknown`."""


@dataclass(frozen=True)
class Ranking:
    split: ScoredSplit
    scorer: Scorer
    inputs: Scores
    """The scores of the unchanged inputs."""
    candidates: Sequence[Candidate]
    recipes: dict[str, dict[str, Any]]
    """Each recipe key that differs between the checkpoints, with each checkpoint's value."""
    failed: dict[str, str]
    """The error of each candidate that could not run, by its title."""

    @property
    def metrics(self) -> list[Metric]:
        """The metrics that could be computed."""
        return [m for name, m in self.scorer.metrics.items() if name not in self.scorer.omitted]

    @cached_property
    def rows(self) -> list[RankedCandidate]:
        """Best first, by rank sum. Ties share a rank, and are ordered by the first metric."""
        means = [candidate.mean for candidate in self.candidates]
        sums, first = rank_sums(means, self.metrics), rank_sums(means, self.metrics[:1])
        rows = list(map(RankedCandidate, self.candidates, ranks(sums), sums))
        return [rows[i] for i in sorted(range(len(rows)), key=lambda i: (sums[i], first[i]))]

    @property
    def winner(self) -> Candidate:
        return self.rows[0].candidate

    @cached_property
    def leads(self) -> list[Lead]:
        if len(self.rows) < 2:
            return []
        ours, theirs = (row.candidate.measured.scores.images for row in self.rows[:2])
        scenes, leads = self.split.scenes, []
        for metric in (metric for metric in self.metrics if metric.per_image):
            gap = paired_difference(ours[metric.name], theirs[metric.name], scenes)
            if len(set(scenes)) < MIN_SCENES or math.isnan(gap.low):
                verdict = "unknown"
            elif gap.is_within_noise:
                verdict = "within noise"
            else:
                verdict = "better" if metric.is_better(gap.mean, 0) else "worse"
            leads.append(Lead(metric, gap, verdict))
        return leads

    @property
    def lead_is_clear(self) -> bool | None:
        """Whether the winner is better in some metric and worse in none. None if unknown."""
        verdicts = {lead.verdict for lead in self.leads} - {"unknown"}
        return "better" in verdicts and "worse" not in verdicts if verdicts else None

    @property
    def beats_inputs(self) -> bool:
        winner, inputs = rank_sums([self.winner.mean, self.inputs.mean], self.metrics)
        return winner < inputs

    def document(self) -> dict[str, Any]:
        """The output of `--json`."""
        lead = self.leads and {
            "clear": self.lead_is_clear,
            "difference": {
                lead.metric.name: asdict(lead.gap) | {"verdict": lead.verdict}
                for lead in self.leads
            },
        }
        return {
            "protocol": self.scorer.protocol.document(),
            "count": len(self.split.pairs),
            "scenes": len(set(self.split.scenes)),
            "native": self.split.is_native,
            "inputs": dict.fromkeys(CHALLENGE_METRICS) | self.inputs.mean,
            "rows": [self._row_document(row) for row in self.rows],
            "lead": lead or None,
            "command": self.winner.command,
            "omitted": self.scorer.omitted,
            "failed": [{"weights": name, "error": why} for name, why in self.failed.items()],
        }

    def _row_document(self, row: RankedCandidate) -> dict[str, Any]:
        candidate = row.candidate
        return {
            "weights": candidate.weights,
            "settings": candidate.settings.document(),
            "mean": dict.fromkeys(CHALLENGE_METRICS) | candidate.mean,
            "rank": row.rank,
            "rank_sum": row.rank_sum,
            "seconds_per_image": candidate.measured.seconds_per_image,
            "recipe": {key: each.get(candidate.weights) for key, each in self.recipes.items()},
            "trained_on": candidate.trained_on,
        }


def recipe_differences(values: Mapping[str, Any], key: str = "") -> dict[str, dict[str, Any]]:
    """Each recipe key that differs, as `--set` spells it, with its value in each checkpoint.

    A key is compared only between the recipes that have it, so the sizes of one architecture are
    not listed against another. In `loss` and `args`, a missing key does count as a difference.
    """
    found: dict[str, dict[str, Any]] = {}
    if key == "stages":  # Match stages by name, not by position.
        values = {name: {s["name"]: s for s in stages} for name, stages in values.items() if stages}
        found |= differences({name: list(stages) for name, stages in values.items()}, key)
    tables = {name: value for name, value in values.items() if isinstance(value, Mapping)}
    found |= differences({name: "yes" if name in tables else values[name] for name in values}, key)
    missing = dict.fromkeys(tables) if key.endswith(("loss", "args")) else {}
    for child in dict.fromkeys(child for table in tables.values() for child in table):
        present = {name: table[child] for name, table in tables.items() if child in table}
        found |= recipe_differences(missing | present, f"{key}.{child}".lstrip("."))
    return found
