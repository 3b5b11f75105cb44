"""The training loop."""

import time
from collections import defaultdict, deque
from collections.abc import Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from statistics import fmean
from threading import Event

import numpy as np
import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.runtime.devices import device_name
from candle_cli.runtime.progress import Progress
from candle_cli.storage.output_folder import OutputFolder
from candle_cli.storage.records import Provenance, TrainingRecord
from candle_cli.training.batches import Batch
from candle_cli.training.history import Row, ranked, validated
from candle_cli.training.loader import loading
from candle_cli.training.plan import Fit
from candle_cli.training.run_folder import RunFolder
from candle_cli.training.samples import Crops, Request
from candle_cli.training.schedule import ScheduledStage, schedule_stages
from candle_cli.training.signals import stop_requests
from candle_cli.training.state import RunState
from candle_cli.training.step import TrainingStep
from candle_cli.training.training_data import TrainingData
from candle_cli.training.validation import Scores, Validator

MAX_SKIPS_IN_A_ROW = 20
SAVE_SECONDS = 600
_TIMED_STEPS = 50


@dataclass(frozen=True)
class Outcome:
    finished: bool
    """False when a signal stopped the run, which can then be resumed."""
    steps: int
    samples: int
    skipped: int
    best: Row
    last: Row
    """Rows of the metrics table; empty before the first validation."""
    best_metric: str


class Trainer:
    def __init__(
        self,
        step: TrainingStep,
        validator: Validator,
        data: TrainingData,
        plan: Sequence[Fit],
        state: RunState,
        workers: int,
        progress: Progress,
    ) -> None:
        self.step, self.validator, self.data, self.plan = step, validator, data, plan
        self.state, self.workers, self.progress = state, workers, progress
        self.recipe, self.cluster = step.recipe, step.cluster
        self.stages = schedule_stages(self.recipe.stages, sum(state.pair_counts))
        self.total = self.stages[-1].steps.stop
        self._folder: RunFolder | None = None
        self._losses: dict[str, list[float]] = defaultdict(list)
        self._seconds: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._skips_in_a_row = 0
        self._saved_at = time.monotonic()

    def starting_scores(self) -> Scores:
        """The validation scores before step 1. A resumed run remembers them."""
        self.cluster.wait()
        if self.state.step == 0:
            self.state.starting_scores = self.validator().scores
        return self.state.starting_scores

    def run(self, output: OutputFolder | None) -> Outcome:
        """`output` is None in all but the main process."""
        self.cluster.wait()  # Without a time limit, unlike the collectives that follow.
        state, metric = self.state, self.validator.best_metric
        folder = self._folder = (
            RunFolder(output, self.recipe, state, metric, self.progress) if output else None
        )
        with closing(folder) if folder else nullcontext(), stop_requests() as stop:
            self._saved_at = time.monotonic()
            for stage, fit in zip(self.stages, self.plan, strict=True):
                if state.step < stage.steps.stop and self._run_stage(stage, fit, stop):
                    break
            if folder and state.step == self.total:
                folder.finish()
        best, last = (
            next(iter(rows), {})
            for rows in (ranked(state.history, metric), reversed(validated(state.history)))
        )
        finished = state.step == self.total
        return Outcome(finished, state.step, state.samples, state.skipped, best, last, metric.name)

    def _run_stage(self, scheduled: ScheduledStage, fit: Fit, stop: Event) -> bool:
        """Returns whether the run was told to stop."""
        stage, recipe, cluster = scheduled.stage, self.recipe, self.cluster
        steps = range(self.state.step, scheduled.steps.stop)
        weights = stage.weights or self.data.weights
        crops = Crops(self.data.training, weights, stage.crop, recipe.seed, recipe.data.augment)
        requests = (
            Request(n, scheduled.samples(n)[cluster.rank :: cluster.size], fit.micro_batch)
            for n in steps
        )
        self.step.begin(stage, fit.checkpoint_activations)
        self._seconds.clear()
        with loading(crops, requests, self.workers, cluster.device) as batches:
            for number in steps:
                started = time.monotonic()
                stopping = self._train(scheduled, number, next(batches), stop)
                self._seconds.append(time.monotonic() - started)
                self._show(scheduled)
                if number == steps[-1]:
                    self.step.adopt_average()
                if number == steps[-1] or self.state.step % recipe.validate_every == 0:
                    self._validate(scheduled)
                elif self.state.step % recipe.log_every == 0:
                    self._log(scheduled, {})
                if stopping or time.monotonic() - self._saved_at > SAVE_SECONDS:
                    self._save()
                if stopping:
                    return True
        return False

    def _train(
        self, scheduled: ScheduledStage, number: int, batches: list[Batch], stop: Event
    ) -> bool:
        """One optimiser step. Returns whether any process was told to stop."""
        seeds = np.random.SeedSequence([self.recipe.seed, number, self.cluster.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        losses, stopping = self.step.run(batches, scheduled.rates(number), number, stop)
        for name, value in (losses or {}).items():
            self._losses[name].append(value)
        self.state.skipped += losses is None
        self._skips_in_a_row = self._skips_in_a_row + 1 if losses is None else 0
        if self._skips_in_a_row >= min(MAX_SKIPS_IN_A_ROW, self.total):
            raise CandleError(
                f"the loss has not been finite for {self._skips_in_a_row} steps, up to step "
                f"{number + 1}; any saved checkpoint is still good. "
                "Try a lower learning rate, or precision=fp32"
            )
        self.state.step, self.state.samples = number + 1, scheduled.samples(number).stop
        return stopping

    def _speed(self, scheduled: ScheduledStage) -> float:
        return scheduled.stage.batch / max(fmean(self._seconds), 1e-9)

    def _show(self, scheduled: ScheduledStage) -> None:
        detail = [scheduled.stage.name, f"{self._speed(scheduled):.3g} samples/s"]
        detail += [f"loss {loss:.4f}" for loss in self._losses.get("loss", [])[-1:]]
        self.progress.update("training", self.state.step, self.total, ", ".join(detail))

    def _log(self, scheduled: ScheduledStage, scores: Scores) -> Row:
        state = self.state
        row = {"step": state.step, "stage": scheduled.stage.name, "samples": state.samples}
        row |= {"rate": scheduled.rate(state.step - 1), "skipped": state.skipped, **scores}
        row |= {name: fmean(values) for name, values in self._losses.items()}
        state.history.append(row | {"samples_per_second": self._speed(scheduled)})
        self._losses.clear()
        if self._folder:
            self._folder.log(state.history[-1])
        return state.history[-1]

    def _validate(self, scheduled: ScheduledStage) -> None:
        validation = self.validator()
        row = self._log(scheduled, validation.scores)
        is_best = row in ranked(self.state.history, self.validator.best_metric)[:1]
        parts = [f"step {row['step']:,}/{self.total:,} {row['stage']}"]
        parts += [f"loss {row['loss']:.4f}"] if "loss" in row else []
        parts += [f"{row['samples_per_second']:.3g} samples/s"]
        parts += [f"{name}: {self.validator.describe(s)}" for name, s in validation.by_set.items()]
        self.progress.line(" | ".join(parts + ["best"] * is_best))
        if self._folder:
            self._folder.save_validated(self._checkpoint(), validation)
        self._save()

    def _save(self) -> None:
        self.state.seconds, self._saved_at = self._seconds_in_all(), time.monotonic()
        if self._folder:
            self._folder.save(self._checkpoint(), self.step.state_dict())

    def _seconds_in_all(self) -> float | None:
        earlier = self.state.seconds
        return None if earlier is None else earlier + time.monotonic() - self._saved_at

    def _checkpoint(self) -> Checkpoint:
        state, seconds = self.state, self._seconds_in_all()
        config, weights = self.recipe.model, self.step.averaged.state_dict()
        if not self.step.refines:
            config = config.model_copy(update={"refiner": None})
            weights = {key: value for key, value in weights.items() if key.startswith("backbone.")}
        inherited = TrainingRecord(**state.inherited)
        latest = next((row for row in state.history[-1:] if row["step"] == state.step), {})
        record = TrainingRecord(
            **Provenance.of([inherited, Provenance(**state.provenance)]).document(),
            recipe=self.recipe.document(),
            data=self.data.names,
            steps=state.step,
            samples=state.samples,
            earlier_samples=inherited.samples + inherited.earlier_samples,
            validation={
                name: latest[name]
                for name in self.validator.metrics
                if np.isfinite(latest.get(name, np.nan))
            },
            trained_on=tuple(sorted({*inherited.trained_on, *self.data.origins})),
            started_from=inherited.model_copy(update={"trained_on": ()})
            if inherited.steps
            else None,
            device_name=device_name(self.cluster.device),
            devices=self.cluster.size,
            precision=self.step.precision,
            hours=None if seconds is None else round(seconds / 3600, 4),
        )
        return Checkpoint(config, weights, record)
