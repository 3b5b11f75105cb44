"""Candidates in the leaderboard's order, and whether the winner's lead is more than noise."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from candle_cli.inference.settings import InferenceSettings
from candle_cli.metrics.builtin import CHALLENGE_METRICS
from candle_cli.metrics.metric import Metric
from candle_cli.scoring.cache import Measured
from candle_cli.scoring.leaderboard import rank_sums, ranks
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.scoring.split import Split
from candle_cli.scoring.statistics import Difference, paired_difference

MIN_SCENES = 6
"""With fewer, a coin toss gives one side every scene more than 5% of the time."""


@dataclass(frozen=True)
class Candidate:
    """A checkpoint, run with one choice of settings."""

    weights: str
    title: str
    """The weights, and the settings that vary between candidates."""
    settings: InferenceSettings
    command: str
    measured: Measured
    trained_on: int
    """How many of the scored pairs it has trained on."""

    @property
    def mean(self) -> dict[str, float]:
        return self.measured.scores.mean


@dataclass(frozen=True)
class Row:
    candidate: Candidate
    rank: int
    rank_sum: int


@dataclass(frozen=True)
class Lead:
    """The winner minus the runner-up, in one metric."""

    metric: Metric
    gap: Difference
    verdict: str
    """better, worse, within noise, or unknown."""


@dataclass(frozen=True)
class Ranking:
    split: Split
    scorer: Scorer
    inputs: Scores
    """The scores of doing nothing."""
    candidates: Sequence[Candidate]
    recipes: dict[str, dict[str, Any]]
    """Each setting that differs, with each checkpoint's value."""
    failed: dict[str, str]

    @property
    def metrics(self) -> list[Metric]:
        """Those that could be computed."""
        return [m for name, m in self.scorer.metrics.items() if name not in self.scorer.omitted]

    @cached_property
    def rows(self) -> list[Row]:
        """Best first. Equal sums share a rank, and are listed by the first metric."""
        means = [candidate.mean for candidate in self.candidates]
        sums, first = rank_sums(means, self.metrics), rank_sums(means, self.metrics[:1])
        rows = list(map(Row, self.candidates, ranks(sums), sums))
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
            elif gap.low <= 0 <= gap.high:
                verdict = "within noise"
            else:
                verdict = "better" if metric.is_better(gap.mean, 0) else "worse"
            leads.append(Lead(metric, gap, verdict))
        return leads

    @property
    def lead_is_clear(self) -> bool | None:
        """Better in some metric and worse in none. None if that cannot be told."""
        verdicts = {lead.verdict for lead in self.leads} - {"unknown"}
        return "better" in verdicts and "worse" not in verdicts if verdicts else None

    @property
    def beats_inputs(self) -> bool:
        winner, inputs = rank_sums([self.winner.mean, self.inputs.mean], self.metrics)
        return winner < inputs

    def document(self) -> dict[str, Any]:
        protocol = self.scorer.protocol
        lead = self.leads and {
            "clear": self.lead_is_clear,
            "difference": {
                lead.metric.name: asdict(lead.gap) | {"verdict": lead.verdict}
                for lead in self.leads
            },
        }
        return {
            "protocol": asdict(protocol) | {"description": protocol.description},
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

    def _row_document(self, row: Row) -> dict[str, Any]:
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
