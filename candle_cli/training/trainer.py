"""The training step (`Trainer.train_step`) and the loop around it (`TrainingRun.train`).

`setup.py` builds both.
"""

import json
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError
from candle_cli.models.contract import eval_mode
from candle_cli.models.layers import CheckpointedBlock
from candle_cli.models.model import Model
from candle_cli.runtime.devices import autocast, choose_precision, device_name, tf32
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.seeds import seed_everything, seeded
from candle_cli.runtime.signals import stop_on_signal
from candle_cli.storage.records import Lineage, TrainingRecord
from candle_cli.training.augmentation import Augmentation
from candle_cli.training.batches import Batch
from candle_cli.training.distributed import ProcessGroup
from candle_cli.training.loader import loading
from candle_cli.training.losses import Loss, Prediction, load_term
from candle_cli.training.prefixes import check_prefixes, is_under_any
from candle_cli.training.recipe import Recipe, Stage
from candle_cli.training.run_folder import RunFolder
from candle_cli.training.samples import Crops, Request
from candle_cli.training.schedule import MemoryPlan, ScheduledStage, schedule_stages
from candle_cli.training.state import HistoryRow, RunState
from candle_cli.training.tokens import TokenCache, mix_mean_tokens, priors_of
from candle_cli.training.training_data import TrainingData
from candle_cli.training.users_code import UsersCode
from candle_cli.training.validation import Validator

MAX_SKIPS_IN_A_ROW = 20
SAVE_SECONDS = 600


class Trainer:
    """A model in training, with its optimisers, losses, loss scaler and EMA."""

    def __init__(
        self,
        recipe: Recipe,
        model: Model,
        encoder: Encoder | None,
        group: ProcessGroup,
        metric_weights: Path | None = None,
        *,
        from_weights: bool = False,
        untrained: Sequence[str] = (),
    ) -> None:
        """`untrained` has the prefixes of the parts that did not start from trained weights."""
        self.recipe, self.group, self.device = recipe, group, group.device
        self.model = model.to(self.device)
        chosen = recipe.freeze_statistics
        self.fixed_statistics = [
            module
            for name, module in model.named_modules()
            if getattr(module, "running_mean", None) is not None
            and (from_weights and not is_under_any(name, untrained) if chosen is None else chosen)
        ]
        """A few small batches would replace BatchNorm statistics that a whole run has gathered."""
        self.ddp_model: nn.Module = self.model
        """The model inside DistributedDataParallel. With one process, the model itself."""
        self.encoder = encoder.to(self.device) if encoder else None
        self.trainable: set[Tensor] = {p for p in model.parameters() if p.requires_grad}
        self.precision = choose_precision(recipe.precision, self.device)
        self.optimisers = recipe.optimiser.build(model, self.precision)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self.ema: Model | None = None
        """The exponential moving average (EMA) of the weights and buffers. It stays in training
        mode between validations, since some layers, such as LoRA's, change weights in eval mode."""
        if recipe.ema:  # It is built anew, because not every module can be deep-copied.
            with seeded(recipe.seed, self.device):
                shapes = encoder or recipe.model.meta_encoder()  # A dry run may lack its weights.
                self.ema = recipe.model.build(shapes, model.state_dict())
            self.ema.to(self.device).load_state_dict(model.state_dict())
            self.ema.requires_grad_(False)
        # Stages share a term, which may hold a large network.
        load = cache(
            lambda kind, args: load_term(kind, json.loads(args), self.device, metric_weights)
        )
        self._losses = [
            Loss(recipe.loss_of(stage), lambda kind, args: load(kind, json.dumps(args)))
            for stage in recipe.stages
        ]
        for stage, loss in zip(recipe.stages, self._losses, strict=True):
            loss.check(stage.crop, self.device)
            _check_freeze(model, stage, self.trainable)
        self.stage, self.loss = recipe.stages[0], self._losses[0]
        self.token_cache: TokenCache | None = None
        self.use_refiner = False
        """The refiner stays off until a stage trains it, unless it came with trained weights."""

    def train_step(
        self, micro_batches: Sequence[Batch], lrs: dict[str, float], step: int, stop: bool = False
    ) -> tuple[dict[str, float] | None, bool]:
        """Run one optimiser step. `lrs` has the learning rate of each part of the model.

        Returns the losses, or None if the step was skipped because a loss or a gradient was not
        finite. Also returns whether any process passed `stop`, so that all stop at the same step.
        """
        buffers_before = [buffer.clone() for buffer in self.model.buffers()]
        self.model.zero_grad()

        # Forward and backward. The gradients accumulate over the micro-batches.
        micro_losses = []
        for number, batch in enumerate(micro_batches, 1):
            with self.group.no_sync(self.ddp_model, enabled=number < len(micro_batches)):
                with tf32(self.device, enabled=True):
                    restored, image, outputs = self.predict(self.ddp_model, batch)
                # The graph is cut here, so that the loss and its gradient run without TF32.
                tensors = [restored, *outputs]
                cut = [each.detach().requires_grad_(each.requires_grad) for each in tensors]
                with tf32(self.device, enabled=False):
                    losses = self.loss(Prediction(cut[0], image, cut[1:]), batch.gt)
                    losses = losses * (len(restored) / self.stage.batch)
                    # DDP averages over the processes, but these fractions of the batch must add up.
                    self.scaler.scale(losses[0] * self.group.world_size).backward()
                used = [number for number, each in enumerate(cut) if each.grad is not None]
                with tf32(self.device, enabled=True):
                    torch.autograd.backward([tensors[n] for n in used], [cut[n].grad for n in used])
            micro_losses.append(losses.detach())

        # Unscale (fp16 only) and clip.
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        grad_norm = nn.utils.get_total_norm(gradients)
        if max_norm := self.recipe.optimiser.clip:
            nn.utils.clip_grads_with_norm_(self.model.parameters(), max_norm, grad_norm)

        # One all-reduce and one GPU-to-CPU sync bring back all that the CPU needs.
        flags = torch.stack([~grad_norm.isfinite(), torch.full_like(grad_norm, stop) > 0])
        totals = self.group.sum(torch.cat([torch.stack(micro_losses).sum(0), flags]))
        *loss_values, bad_gradients, stop_requests = totals.tolist()

        if bad_gradients or not all(map(math.isfinite, loss_values)):
            # Skip the step. Restore the buffers, or BatchNorm's statistics would keep the NaN.
            for buffer, before in zip(self.model.buffers(), buffers_before, strict=True):
                buffer.copy_(before)
            self.scaler.update()  # In fp16, this halves the loss scale.
            return None, bool(stop_requests)

        # Update the weights, and then their EMA.
        for optimiser in self.optimisers:
            for parameter_group in optimiser.param_groups:
                parameter_group["lr"] = lrs[parameter_group["part"]]
            self.scaler.step(optimiser)
        self.scaler.update()
        if self.ema:
            # EMA warm-up: start with a low decay.
            _update_ema(self.ema, self.model, min(self.recipe.ema, (1 + step) / (10 + step)))

        names = ["loss", *(f"loss/{name}" for name in self.loss.names)]
        return dict(zip(names, loss_values, strict=True)), bool(stop_requests)

    def predict(self, model: nn.Module, batch: Batch) -> Prediction:
        """Run the frozen encoder and then `model` on a batch, under autocast."""
        with autocast(self.device, self.precision):
            # A stage's own token grid and token mixing are for training only, not for validation.
            is_training = torch.is_grad_enabled()
            grid = self.stage.grid if is_training else None
            encoder = self.encoder if self.stage.guided else None
            priors = priors_of(batch, encoder, grid, self.token_cache)
            if is_training and self.recipe.data.token_mixing:
                priors = mix_mean_tokens(priors, self.recipe.data.token_mixing)
            if not self.loss.needs_outputs:
                return Prediction(model(batch.input, priors, self.use_refiner), batch.input)
            restored, outputs = model(batch.input, priors, self.use_refiner, all_outputs=True)
            return Prediction(restored, batch.input, outputs)

    @property
    def has_loss_on_outputs(self) -> bool:
        return any(loss.needs_outputs for loss in self._losses)

    def start_stage(self, stage: Stage, checkpoint_activations: bool, *, ddp: bool = True) -> None:
        """Switch to the stage's loss and trained parts. The memory probe passes `ddp=False`."""
        budget = self.recipe.data.token_cache * 2**30 / self.group.per_node
        if not budget and self.recipe.crops_per_image(stage) == 1:
            self.token_cache = None
        elif self.token_cache is None or stage.grid != self.stage.grid:
            self.token_cache = TokenCache(budget)
        self.stage, self.loss = stage, self._losses[self.recipe.stages.index(stage)]
        self.use_refiner |= stage.trains != "backbone"
        self.model.zero_grad()
        set_trained_parts(self.model, stage, self.trainable)
        for module in self.fixed_statistics:
            module.eval()
        self.model.checkpoint_activations(checkpoint_activations)
        self.ddp_model = self.model  # This releases the previous stage's wrapper.
        if ddp:
            may_have_unused = self.recipe.model.is_foreign or not stage.guided
            self.ddp_model = self.group.wrap(self.model, find_unused_parameters=may_have_unused)

    def end_stage(self) -> None:
        """Continue from the EMA, so that a part frozen by the next stage equals the saved one."""
        self.model.load_state_dict(self.eval_model.state_dict())

    @property
    def eval_model(self) -> Model:
        """The model that is validated and saved: the EMA if there is one."""
        return self.ema or self.model

    def evaluate(self, batch: Batch) -> Tensor:
        """Restore a batch with `eval_model`, in eval mode and without gradients."""

        def in_one_pass(batch: Batch) -> Tensor:
            return self.predict(self.eval_model, batch).restored

        # Eager mode, because each new image size would be compiled again.
        with torch.no_grad(), torch.compiler.set_stance("force_eager"), eval_mode(self.eval_model):
            if tiles := self.recipe.model.procedure.tiles:  # As in inference.
                return tiles.restore(lambda images: in_one_pass(Batch(images, images)), batch.input)
            return in_one_pass(batch)

    def compile(self) -> None:
        """Compile block by block. This is quicker, since blocks of one width share their code."""
        # Each width needs one compilation in each stage, and torch's default limit is 8.
        config = torch._dynamo.config
        config.cache_size_limit = config.accumulated_cache_size_limit = 256
        for part in self.model.children():
            blocks: list[nn.Module] = [
                m for m in part.modules() if isinstance(m, CheckpointedBlock)
            ]
            for module in blocks or [part]:
                module.compile(dynamic=False)

    def state_dict(self) -> dict[str, Any]:
        """These keys are part of the format of `state.pt`. `published` holds the EMA."""
        return {
            "model": self.model.state_dict(),
            "published": self.eval_model.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "scaler": self.scaler.state_dict(),
            "refines": self.use_refiner,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.eval_model.load_state_dict(state["published"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            # Only the moments are loaded. The parameter groups follow from the recipe.
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved["state"]})
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
        self.use_refiner = state["refines"]


@dataclass(frozen=True)
class RunOutcome:
    finished: bool
    """False if a signal stopped the run. It can then be resumed."""
    steps: int
    samples: int
    skipped: int
    best: HistoryRow
    last: HistoryRow
    """The best and the last validation, as rows of metrics.csv. Empty if there was none."""
    best_metric: str
    before: dict[str, float] | None
    """The validation scores of the weights that the run started from, if it started from any."""


@dataclass
class TrainingRun:
    """The training loop, with its validation, logging and saving."""

    trainer: Trainer
    validator: Validator
    data: TrainingData
    state: RunState
    code: UsersCode
    progress: Progress
    problems: Sequence[str]
    """What would stop the run on this machine, when it is only planned for another."""
    plans: Sequence[MemoryPlan] = ()
    """One for each stage. `plan_run` sets these and the number of loader workers."""
    workers: int = 0
    folder: RunFolder | None = None
    """It stays None in every process but the main one."""

    def __post_init__(self) -> None:
        self.recipe, self.group = self.trainer.recipe, self.trainer.group
        self.stages = schedule_stages(self.recipe, sum(self.state.pair_counts))
        self.total_steps = self.stages[-1].steps.stop
        self._losses_since_log: dict[str, list[float]] = defaultdict(list)
        self._step_seconds: deque[float] = deque(maxlen=50)
        self._skips_in_a_row = 0
        self._saved_at = time.monotonic()

    def train(self) -> RunOutcome:
        """Train from the current step to the end, or until a signal asks to stop."""
        state, metric = self.state, self.validator.best_metric
        if state.from_weights and state.step == 0 and self.validator.sets:
            self._validate_starting_weights()
        self._saved_at = time.monotonic()
        with stop_on_signal() as stop:
            for scheduled, plan in zip(self.stages, self.plans, strict=True):
                if state.step >= scheduled.steps.stop:
                    continue  # The run was resumed after this stage.
                if self._train_stage(scheduled, plan, stop):
                    break
            finished = state.step == self.total_steps
            if self.folder and finished:
                self.folder.finish()
        best = next(iter(state.best_first(metric)), {})
        last = next(reversed(state.validations), {})
        before = state.starting_scores or None
        return RunOutcome(
            finished, state.step, state.samples, state.skipped, best, last, metric.name, before
        )

    def _train_stage(
        self, scheduled: ScheduledStage, plan: MemoryPlan, stop: threading.Event
    ) -> bool:
        """Returns True if the run must stop."""
        stage, recipe, group, state = scheduled.stage, self.recipe, self.group, self.state
        steps = range(state.step, scheduled.steps.stop)
        weights = stage.weights or self.data.weights
        crops = Crops(
            self.data.training,
            weights,
            stage.crop,
            recipe.seed,
            Augmentation(recipe.data.augment),
            scheduled.crops_per_image,
            scheduled.first_sample,
        )
        requests = (
            Request(step, scheduled.samples(step)[group.rank :: group.world_size], plan.micro_batch)
            for step in steps
        )
        self.trainer.start_stage(stage, plan.checkpoint_activations)
        self._step_seconds.clear()
        with loading(crops, requests, self.workers, group.device) as loader:
            for step in steps:
                started = time.monotonic()
                micro_batches = next(loader)
                # Each step has its own seed, so a resumed run draws the same random numbers.
                seeds = np.random.SeedSequence([recipe.seed, step, group.rank])
                seed_everything(int(seeds.generate_state(1)[0]), group.device)
                losses, must_stop = self.trainer.train_step(
                    micro_batches, scheduled.lrs(step), step, stop.is_set()
                )
                state.step, state.samples = step + 1, scheduled.samples(step).stop
                self._record_step(losses, time.monotonic() - started)

                is_last = step == steps[-1]
                if is_last:
                    self.trainer.end_stage()
                if is_last or state.step % recipe.validate_every == 0:
                    self._validate(scheduled)
                    self._save()
                elif state.step % recipe.log_every == 0:
                    self._log(scheduled, {})
                if must_stop or time.monotonic() - self._saved_at > SAVE_SECONDS:
                    self._save()
                if must_stop:
                    return True
        return False

    def _validate_starting_weights(self) -> None:
        """They compete for `best` as step 0, so that `best` is never worse than they are."""
        # The first stage may train without the encoder. The last one uses it as inference does.
        self.trainer.stage = self.recipe.stages[-1]
        result = self.validator.validate()
        row = {"step": 0, "stage": self.recipe.stages[0].name, "samples": 0, **result.scores}
        self.state.starting_scores = result.scores
        self.state.history.append(row)
        step = f"step 0/{self.total_steps:,} starting weights"
        self.progress.line(" | ".join([step, *self.validator.format(result)]))
        if self.folder:
            self.folder.log(row)
            self.folder.save_validation(self._checkpoint(), result)

    def _record_step(self, losses: dict[str, float] | None, seconds: float) -> None:
        """Update the counters and the progress bar. Too many skipped steps are an error."""
        self.state.skipped += losses is None
        self._skips_in_a_row = self._skips_in_a_row + 1 if losses is None else 0
        if self._skips_in_a_row >= min(MAX_SKIPS_IN_A_ROW, self.total_steps):
            raise CandleError(
                f"the loss or its gradient has not been finite for {self._skips_in_a_row} steps, "
                f"up to step {self.state.step}. Any saved checkpoint is still good. "
                "Try a lower learning rate, or precision=fp32"
            )
        for name, value in (losses or {}).items():
            self._losses_since_log[name].append(value)
        self._step_seconds.append(seconds)
        detail = f"{self.trainer.stage.name}, {self._samples_per_second():.3g} samples/s"
        detail += f", loss {losses['loss']:.4f}" if losses else ""
        self.progress.update("training", self.state.step, self.total_steps, detail)

    def _samples_per_second(self) -> float:
        return self.trainer.stage.batch / max(fmean(self._step_seconds), 1e-9)

    def _log(self, scheduled: ScheduledStage, scores: dict[str, float]) -> HistoryRow:
        """Add a row to the history, with the mean losses since the previous row."""
        state = self.state
        row = {
            "step": state.step,
            "stage": scheduled.stage.name,
            "samples": state.samples,
            "rate": scheduled.lr(state.step - 1),
            "skipped": state.skipped,
            **scores,
            **{name: fmean(values) for name, values in self._losses_since_log.items()},
            "samples_per_second": self._samples_per_second(),
        }
        state.history.append(row)
        self._losses_since_log.clear()
        if self.folder:
            self.folder.log(row)
        return row

    def _validate(self, scheduled: ScheduledStage) -> None:
        result = self.validator.validate()
        row = self._log(scheduled, result.scores)
        parts = [f"step {row['step']:,}/{self.total_steps:,} {row['stage']}"]
        if "loss" in row:
            parts.append(f"loss {row['loss']:.4f}")
        parts.append(f"{row['samples_per_second']:.3g} samples/s")
        parts += self.validator.format(result)
        if row in self.state.best_first(self.validator.best_metric)[:1]:
            parts.append("best")
        self.progress.line(" | ".join(parts))
        if self.folder:
            self.folder.save_validation(self._checkpoint(), result)

    def _save(self) -> None:
        self.state.seconds, self._saved_at = self._total_seconds(), time.monotonic()
        if self.folder:
            self.folder.save(self._checkpoint(), self.trainer.state_dict())

    def _total_seconds(self) -> float | None:
        earlier = self.state.seconds
        return None if earlier is None else earlier + time.monotonic() - self._saved_at

    def _checkpoint(self) -> Checkpoint:
        """The current weights, with the record of how they were trained."""
        state, seconds = self.state, self._total_seconds()
        config, weights = self.recipe.model, self.trainer.eval_model.state_dict()
        if not self.trainer.use_refiner:
            config = config.model_copy(update={"refiner": None})
            weights = {key: value for key, value in weights.items() if key.startswith("backbone.")}
        teachers = self.code.teachers()  # A loss may open its teacher at any step.
        state.inherit(*teachers.values())
        state.teachers = list(dict.fromkeys([*state.teachers, *teachers]))
        inherited = TrainingRecord(**state.inherited)
        lineage = Lineage.of([inherited, *([Lineage(**state.provenance)] if state.step else [])])
        origin = inherited.imported_from or inherited.downloaded_from
        has_past = inherited.steps or inherited.started_from or origin
        hashes = dict.fromkeys(("trained_on", "trained_inputs", "test_overlap"), ())
        started_from = inherited.model_copy(update=hashes) if has_past else None
        row = next((row for row in state.history[-1:] if row["step"] == state.step), {})
        scores = {name: row.get(name, math.nan) for name in self.validator.metrics}
        record = TrainingRecord(
            **lineage.with_overridden().document(),
            recipe=self.recipe.document(),
            data=self.data.names,
            steps=state.step,
            samples=state.samples,
            earlier_samples=inherited.samples + inherited.earlier_samples,
            validation={name: value for name, value in scores.items() if math.isfinite(value)},
            teachers=tuple(state.teachers),
            started_from=started_from,
            device_name=device_name(self.group.device),
            devices=self.group.world_size,
            precision=self.trainer.precision,
            hours=None if seconds is None else round(seconds / 3600, 4),
        )
        return Checkpoint(config, weights, record)


def set_trained_parts(model: Model, stage: Stage, trainable: set[Tensor]) -> None:
    """Freeze the parts that the stage does not train. Weights outside `trainable` stay frozen."""
    for name, part in model.named_children():
        part.train(stage.trains in (name, "both"))
    for name, module in model.named_modules():
        if is_under_any(name, stage.freeze):
            module.eval()  # This fixes BatchNorm's statistics too.
    trained = _trained_in(stage, model) & trainable
    for weight in model.parameters():
        weight.requires_grad_(weight in trained)


def _trained_in(stage: Stage, model: Model) -> set[Tensor]:
    """A weight that has several names is frozen if any of them is."""
    named: list[tuple[str, Tensor]] = list(model.named_parameters(remove_duplicate=False))
    frozen = {weight for name, weight in named if is_under_any(name, stage.freeze)}
    return {w for name, w in named if stage.trains in (name.partition(".")[0], "both")} - frozen


def _check_freeze(model: Model, stage: Stage, trainable: set[Tensor]) -> None:
    check_prefixes(stage.freeze, model.state_dict(), f"stages.{stage.name}.freeze")
    if stage.freeze and not _trained_in(stage, model) & trainable:
        raise CandleError(f"stage {stage.name} freezes every parameter that it would train")


@torch.no_grad()
def _update_ema(ema: Model, model: Model, decay: float) -> None:
    averages, values = [], []
    for average, value in zip(ema.state_dict().values(), model.state_dict().values(), strict=True):
        if average.is_floating_point():
            averages.append(average)
            values.append(value)
        else:
            average.copy_(value)
    torch._foreach_lerp_(averages, values, 1 - decay)
