"""The training loop."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from threading import Event
from typing import Any

import numpy as np
import torch

from candle_cli.checkpoints.store import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.records import Provenance, TrainingRecord
from candle_cli.training.distributed import Cluster, stop_requests
from candle_cli.training.run_folder import RunFolder
from candle_cli.training.samples import Batch, Crops, load_batches
from candle_cli.training.schedule import ScheduledStage, schedule_stages
from candle_cli.training.state import RunState
from candle_cli.training.step import TrainingStep
from candle_cli.training.training_data import TrainingData
from candle_cli.training.validation import validate

MAX_SKIPS_IN_A_ROW = 20
SAVE_SECONDS = 600


@dataclass(frozen=True)
class Outcome:
    finished: bool
    """False when a signal stopped the run, which can then be resumed."""
    steps: int
    samples: int
    skipped: int
    best: dict[str, Any]
    last: dict[str, Any]
    """Rows of the metrics table; empty before the first validation."""


class Trainer:
    def __init__(
        self,
        learner: TrainingStep,
        data: TrainingData,
        state: RunState,
        cluster: Cluster,
        folder: Path,
        workers: int,
        progress: Progress,
    ) -> None:
        self.learner, self.data, self.state, self.cluster = learner, data, state, cluster
        self.workers, self.progress = workers, progress
        self.recipe = learner.recipe
        self.legs = schedule_stages(self.recipe.stages, sum(data.counts))
        self.folder = (
            RunFolder(folder, state.step, self.recipe.average_best) if cluster.leads else None
        )
        self._losses: list[float] = []
        self._skips_in_a_row = 0
        self._saved_at = time.monotonic()

    def starting_scores(self) -> dict[str, float]:
        """The validation scores before step 1. A resumed run remembers them."""
        if self.state.step == 0:
            self.state.starting_scores = validate(
                self.learner, self.data.validation, self.cluster
            ).scores
        return self.state.starting_scores

    def run(self) -> Outcome:
        try:
            with stop_requests() as stop:
                finished = all(self._run_leg(leg, stop) for leg in self.legs)
            if finished and self.folder:
                self.folder.save_average(self.state.history)
        finally:
            if self.folder:
                self.folder.close()
        rows = [row for row in self.state.history if "psnr" in row]
        best = max(rows, key=lambda row: row["psnr"], default={})
        state = self.state
        return Outcome(
            finished, state.step, state.samples, state.skipped, best, rows[-1] if rows else {}
        )

    def _run_leg(self, leg: ScheduledStage, stop: Event) -> bool:
        """Returns False when told to stop."""
        steps = range(max(leg.steps.start, self.state.step), leg.steps.stop)
        if not steps:
            return True
        self.learner.begin(leg.stage)
        batches = self._batches(leg, steps)
        for step in steps:
            stopping = self._step(leg, step, batches, stop)
            ends_leg = step == steps[-1]
            if ends_leg:
                self.learner.adopt_average()
            if ends_leg or self.state.step % self.recipe.validate_every == 0:
                self._validate(leg)
            elif self.state.step % self.recipe.log_every == 0:
                self._log(leg, {})
            if stopping or time.monotonic() - self._saved_at > SAVE_SECONDS:
                self._save()
            if stopping:
                return self.state.step == self.legs[-1].steps.stop
        return True

    def _passes(self, leg: ScheduledStage, step: int) -> list[range]:
        """This process's share of a step's samples, split into forward passes."""
        mine = leg.samples(step)[self.cluster.rank :: self.cluster.size]
        count = min(leg.stage.accumulate, len(mine))
        return [mine[offset::count] for offset in range(count)]

    def _batches(self, leg: ScheduledStage, steps: range) -> Iterator[Batch]:
        crops = Crops(self.data.training, self.data.weights, leg.stage.crop, self.recipe.seed)
        numbers = [samples for step in steps for samples in self._passes(leg, step)]
        return load_batches(crops, numbers, self.workers, self.learner.device)

    def _step(self, leg: ScheduledStage, step: int, batches: Iterator[Batch], stop: Event) -> bool:
        """One optimiser step. Returns whether any process was told to stop."""
        seeds = np.random.SeedSequence([self.recipe.seed, step, self.cluster.rank])
        torch.manual_seed(int(seeds.generate_state(1)[0]))
        self.learner.model.zero_grad()
        passes = islice(batches, len(self._passes(leg, step)))
        loss = torch.stack([self.learner.accumulate(batch) for batch in passes]).sum()

        gradients = self.learner.gradients()
        parts = [*gradients, loss, loss.new_tensor(stop.is_set())]
        total = self.cluster.sum(torch.cat([part.flatten() for part in parts]))
        for gradient, summed in zip(
            gradients, total[:-2].split([g.numel() for g in gradients]), strict=True
        ):
            gradient.copy_(summed.view(gradient.shape))

        if total.isfinite().all():
            self.learner.update(leg.rate(step), step)
            self._losses.append(float(total[-2]))
            self._skips_in_a_row = 0
        else:
            self._skip(step)
        self.state.step, self.state.samples = step + 1, leg.samples(step).stop
        self._show(leg)
        return bool(total[-1])

    def _skip(self, step: int) -> None:
        self.state.skipped += 1
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= min(MAX_SKIPS_IN_A_ROW, self.legs[-1].steps.stop):
            raise CandleError(
                f"the loss has not been finite for {self._skips_in_a_row} steps, up to step "
                f"{step + 1}; any saved checkpoint is still good. "
                "Try a lower rate, or precision=fp32"
            )

    def _show(self, leg: ScheduledStage) -> None:
        detail = [leg.stage.name, *(f"loss {loss:.4f}" for loss in self._losses[-1:])]
        scored = next((row for row in reversed(self.state.history) if "psnr" in row), None)
        detail += [f"validation {scored['psnr']:.2f} dB"] if scored else []
        self.progress.update(
            "training", self.state.step, self.legs[-1].steps.stop, ", ".join(detail)
        )

    def _log(self, leg: ScheduledStage, scores: dict[str, float]) -> None:
        state = self.state
        row = {"step": state.step, "stage": leg.stage.name, "samples": state.samples}
        row |= {"rate": leg.rate(state.step - 1), "skipped": state.skipped, **scores}
        state.history.append(row | ({"loss": fmean(self._losses)} if self._losses else {}))
        self._losses.clear()
        if self.folder:
            self.folder.log(state.history[-1])

    def _validate(self, leg: ScheduledStage) -> None:
        validation = validate(self.learner, self.data.validation, self.cluster)
        self._log(leg, validation.scores)
        if self.folder:
            self.folder.save_validated(self._checkpoint(), self.state.history, validation.pictures)
        self._save()

    def _save(self) -> None:
        """The state goes last: whatever it counts as done is then already on disk."""
        if self.folder:
            self.folder.save_last(self._checkpoint(), self.state.history)
            self.state.write(self.folder.path, self.learner.state_dict())
            self.folder.drop_outranked(self.state.history)
        self._saved_at = time.monotonic()

    def _checkpoint(self) -> Checkpoint:
        config, weights = self.recipe.model, self.learner.published.state_dict()
        if not self.learner.refines:
            config = config.model_copy(update={"refiner": None})
            weights = {key: value for key, value in weights.items() if key.startswith("backbone.")}
        inherited = TrainingRecord(**self.state.inherited)
        latest = next(
            (row for row in self.state.history[-1:] if row["step"] == self.state.step), {}
        )
        record = TrainingRecord(
            **Provenance.of([inherited, self.data.provenance]).document(),
            recipe=self.recipe.document(),
            data=self.data.names,
            steps=self.state.step,
            samples=self.state.samples,
            earlier_samples=inherited.samples + inherited.earlier_samples,
            validation={
                key: latest[key]
                for key in ("psnr", "ssim", "colour")
                if np.isfinite(latest.get(key, np.nan))
            },
        )
        return Checkpoint(config, weights, record)
