"""Fitting each stage into memory, by choosing its micro-batch and whether to checkpoint.

On a GPU, a probe runs each candidate plan until one fits. On other devices, and for `--memory`, the
peak is estimated on fake tensors, which have shapes but no data.
"""

import copy
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode

from candle_cli.errors import CandleError, first_line, is_out_of_memory, quote_memory_error
from candle_cli.imaging.tensors import CPU
from candle_cli.metrics.torch_metrics import tensor_ssim
from candle_cli.models.contract import declaring
from candle_cli.models.model import Model
from candle_cli.runtime.devices import autocast, free_memory, main_memory, synchronise, tf32
from candle_cli.runtime.peak_memory import PeakTracker
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training.batches import Batch, as_batch
from candle_cli.training.recipe import Recipe, Stage
from candle_cli.training.schedule import MemoryPlan
from candle_cli.training.sources import PairSource, Source
from candle_cli.training.tokens import priors_of
from candle_cli.training.trainer import Trainer, set_trained_parts

GIB = 2**30
CUDA_CONTEXT = GIB
"""The memory that CUDA, cuDNN and NCCL use for themselves."""
MARGIN = 1.1
"""The peak is multiplied by this, to allow for fragmentation and the kernels' workspaces."""
_SMALL_BATCH_PIXELS = 256 * 256
_MAX_GIB_TIMED_ON_CPU = 4
"""A larger stage would take minutes to time on a CPU."""


def plan_for_device(
    trainer: Trainer, progress: Progress = SILENT, *, always_estimate: bool = False
) -> list[MemoryPlan]:
    """A plan for each stage, on the trainer's own device. Small CPU runs skip the estimate."""
    recipe, model, group = trainer.recipe, trainer.model, trainer.group
    is_small = all(stage.batch * stage.crop**2 <= _SMALL_BATCH_PIXELS for stage in recipe.stages)
    if trainer.device.type == "cuda":
        plans = probe_plans(trainer)
    elif trainer.device.type == "cpu" and is_small and not always_estimate:
        plans = [candidate_plans(stage, model, group.world_size)[0] for stage in recipe.stages]
    else:
        plans = estimate_plans(
            trainer, 0.75 * (main_memory() or math.inf) / group.per_node, progress
        )
    for stage, plan in zip(recipe.stages, plans, strict=True):
        if _has_batch_norm(model, trainer.fixed_statistics) and plan.micro_batch < stage.batch:
            progress.notice(
                f"in stage {stage.name}, BatchNorm sees {plan.micro_batch} of the {stage.batch} "
                "samples at a time, so the result depends on the devices and their memory"
            )
    return plans


def check_token_mixing(recipe: Recipe, plans: Sequence[MemoryPlan]) -> None:
    """Refuse token mixing with a micro-batch of one image, which has nothing to mix with."""
    for stage, plan in zip(recipe.stages, plans, strict=True):
        if recipe.data.token_mixing and stage.guided and plan.micro_batch == 1:
            raise CandleError(
                f"data.token_mixing needs several images in a micro-batch, but stage {stage.name} "
                "has one.\nUse a larger batch or micro_batch, a smaller crop, or "
                "--set data.token_mixing=0"
            )


def candidate_plans(stage: Stage, model: Model, world_size: int) -> list[MemoryPlan]:
    """The plans that the stage's settings allow, fastest first."""
    per_device = math.ceil(stage.batch / world_size)
    if stage.micro_batch:
        sizes = [min(per_device, stage.micro_batch)]
    elif stage.accumulate:
        sizes = [math.ceil(per_device / stage.accumulate)]
    else:
        sizes = sorted({math.ceil(per_device / n) for n in range(1, per_device + 1)}, reverse=True)

    can_checkpoint = bool(list(declaring(model, "set_grad_checkpointing")))
    if stage.checkpoint_activations is None:
        modes = [False, True] if can_checkpoint else [False]
    elif stage.checkpoint_activations and not can_checkpoint:
        raise CandleError(
            f"stage {stage.name} asks for checkpoint_activations, but the network has no "
            "set_grad_checkpointing method; add one, or leave the setting out"
        )
    else:
        modes = [stage.checkpoint_activations]

    plans = [MemoryPlan(size, mode) for mode in modes for size in sizes]
    if _has_batch_norm(model):  # Splitting the batch changes its statistics, so that comes last.
        plans.sort(key=lambda plan: -plan.micro_batch)
    return plans


def random_batch(recipe: Recipe, crop: int | None, count: int, device: torch.device) -> Batch:
    """A batch with the shapes that the loader gives. Without a crop, those of validation."""
    # At native size the images' sizes are not known here, so a tile stands for them.
    whole = (recipe.model.resize_to or (recipe.model.tile, recipe.model.tile))[::-1]
    size = (crop, crop) if crop else whole
    tensors = {key: torch.rand(count, 3, *size, device=device) for key in ("input", "gt")}
    if crop and recipe.data.context == "whole" and not recipe.data.relight:
        tensors["overview"] = torch.rand(count, 3, *whole, device=device)
        tensors["windows"], size = torch.full((count, 4), 0.25, device=device), whole
    if channels := {"depth": 6, "normals": 3}.get(recipe.model.geometry):
        tensors["geometry"] = torch.rand(count, channels, *size, device=device)
    return Batch(**tensors, image_keys=())


def _has_batch_norm(model: nn.Module, apart_from: Sequence[nn.Module] = ()) -> bool:
    modules = set(model.modules()) - set(apart_from)
    return any(isinstance(module, nn.modules.batchnorm._BatchNorm) for module in modules)


def _with_peak(plan: MemoryPlan, peak_bytes: float) -> MemoryPlan:
    return replace(plan, gigabytes=int(100 * peak_bytes / GIB) / 100)


def _does_not_fit(stage: Stage, problem: str, quote: str = "") -> CandleError:
    keys = ("micro_batch", "accumulate", "checkpoint_activations")
    fixed = [key for key in keys if getattr(stage, key) is not None]
    unset = f"--set stages.{stage.name}.{fixed[0]}=auto, or " if fixed else ""
    return CandleError(
        f"stage {stage.name} {problem}.\n"
        f"Use {unset}a smaller stages.{stage.name}.crop, model.working_size or network{quote}"
    )


# The probe: real forward and backward passes on the trainer's device.


def probe_plans(trainer: Trainer, start: Sequence[MemoryPlan] = ()) -> list[MemoryPlan]:
    """For each stage, the fastest plan that fits on the GPU. `start` skips the faster ones.

    Every stage is tried before step 1, so that a late one cannot run out of memory days later.
    """
    device, world_size = trainer.device, trainer.group.world_size
    limit = CUDA_CONTEXT + (free_memory(device) or 0) + torch.cuda.memory_allocated(device)
    _reserved = _reserve_for_training(trainer)
    plans = []
    with _restoring(trainer):
        for number, stage in enumerate(trainer.recipe.stages):
            candidates = candidate_plans(stage, trainer.model, world_size)
            first = candidates.index(replace(start[number], gigabytes=None)) if start else 0
            for plan in candidates[first:]:
                try:
                    needed = _probe_peak(trainer, stage, plan)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    if plan == candidates[-1]:
                        problem = f"ran out of memory with a micro-batch of {plan.micro_batch}"
                        quote = f".\n{quote_memory_error(error)}"
                        raise _does_not_fit(stage, problem, quote) from error
                    continue
                if needed <= limit:  # The last candidate is accepted without this margin.
                    break
            plans.append(_with_peak(plan, needed))
    return plans


def probe_validation(trainer: Trainer, sets: Mapping[str, Source]) -> None:
    """Restore the largest image of each validation set, as the last stage will."""
    stages, _reserved = trainer.recipe.stages, _reserve_for_training(trainer)
    with _restoring(trainer):
        trainer.stage = stages[-1]
        trainer.use_refiner |= any(stage.trains != "backbone" for stage in stages)
        for name, source in sets.items():
            largest = source.largest() if isinstance(source, PairSource) else 0
            batch = as_batch(source.whole(largest), trainer.device)
            try:
                trainer.evaluate(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                height, width = batch.input.shape[2:]
                raise CandleError(
                    f"validation runs out of memory on a {width}×{height} image of {name}.\n"
                    "Use a smaller model.working_size or network, or train without validation: "
                    f"--set data.validation_share=0.\n{quote_memory_error(error)}"
                ) from error


def _reserve_for_training(trainer: Trainer) -> list[Tensor]:
    """Tensors that take up the room that Adam's two moments and DDP's buckets will need later."""
    copies = (0 if trainer.optimisers[0].state else 2) + (1 if trainer.group.world_size > 1 else 0)
    return [torch.empty_like(p) for p in trainer.model.parameters() for _ in range(copies)]


def time_steps(trainer: Trainer, plans: Sequence[MemoryPlan]) -> list[float]:
    """The seconds that one step of each stage takes. Empty if a CPU would take too long."""
    if trainer.device == CPU and any((p.gigabytes or 0) >= _MAX_GIB_TIMED_ON_CPU for p in plans):
        return []
    seconds = []
    with _restoring(trainer):
        for stage, plan in zip(trainer.recipe.stages, plans, strict=True):
            passes = math.ceil(stage.batch / trainer.group.world_size) / plan.micro_batch
            seconds.append(passes * min(_probe_pass(trainer, stage, plan) for _ in range(2)))
    return seconds


def _probe_peak(trainer: Trainer, stage: Stage, plan: MemoryPlan) -> float:
    """The bytes that the plan needs on the GPU."""
    _probe_pass(trainer, stage, plan)  # Not measured: cuDNN tries kernels with huge workspaces.
    torch.cuda.reset_peak_memory_stats(trainer.device)
    _probe_pass(trainer, stage, plan)
    # With accumulation, the gradients of earlier micro-batches are alive at the peak too.
    gradients = sum(p.nbytes for p in trainer.model.parameters() if p.requires_grad)
    return CUDA_CONTEXT + MARGIN * (torch.cuda.max_memory_allocated(trainer.device) + gradients)


def _probe_pass(trainer: Trainer, stage: Stage, plan: MemoryPlan) -> float:
    """Run one random micro-batch forward and backward. Returns the seconds that it took."""
    trainer.start_stage(stage, plan.checkpoint_activations, ddp=False)
    batch = random_batch(trainer.recipe, stage.crop, plan.micro_batch, trainer.device)
    started = time.perf_counter()
    with tf32(trainer.device, enabled=True):
        trainer.loss(trainer.predict(trainer.model, batch), batch.gt)[0].backward()
    synchronise(trainer.device)
    return time.perf_counter() - started


@contextmanager
def _restoring(trainer: Trainer) -> Iterator[None]:
    """Undo what probing does to the gradients, the buffers and the refiner's switch."""
    use_refiner, buffers = trainer.use_refiner, [(b, b.clone()) for b in trainer.model.buffers()]
    try:
        yield
    finally:
        trainer.use_refiner = use_refiner
        trainer.model.zero_grad()
        for buffer, before in buffers:
            buffer.copy_(before)


# The estimate: the same passes on fake tensors.


def estimate_plans(trainer: Trainer, limit: float, progress: Progress = SILENT) -> list[MemoryPlan]:
    """For each stage, the fastest plan whose estimated peak is within `limit` bytes."""
    recipe, model, world_size = trainer.recipe, trainer.model, trainer.group.world_size
    use_refiner = trainer.use_refiner
    candidates = [candidate_plans(stage, model, world_size) for stage in recipe.stages]
    plans: list[MemoryPlan] = []
    try:
        estimator = MemoryEstimator(recipe, model, trainer.precision)
        per_sample, validation = cache(estimator.training_peak), cache(estimator.validation_peak)
        resident = estimator.resident_bytes(world_size)
        for stage in progress.track("planning memory", recipe.stages, len(recipe.stages)):
            use_refiner |= stage.trains != "backbone"
            for plan in candidates[len(plans)]:
                one_sample = per_sample(stage, plan.checkpoint_activations, use_refiner)
                peak = max(plan.micro_batch * one_sample, validation(use_refiner))
                needed = CUDA_CONTEXT + MARGIN * (resident + peak)
                if needed <= limit:
                    break
            else:
                raise _does_not_fit(
                    stage,
                    f"needs {needed / GIB:.2f} GiB with a micro-batch of {plan.micro_batch}, "
                    f"but only {limit / GIB:.2f} GiB are available",
                )
            plans.append(_with_peak(plan, needed))
    except CandleError:
        raise
    except Exception as error:  # A network that reads its tensors' values can fail in many ways.
        progress.notice(f"this network's memory cannot be estimated: {first_line(error)}")
        return [each[0] for each in candidates]
    return plans


class MemoryEstimator:
    """Runs fake copies of the model and the encoder. All results are bytes on one device."""

    def __init__(self, recipe: Recipe, model: Model, precision: str) -> None:
        self.recipe, self.precision = recipe, precision
        self._fake_tensors = FakeTensorMode(allow_non_fake_inputs=True)
        encoder = recipe.model.meta_encoder()
        self.model, self.encoder = self._fake_copy(model), encoder and self._fake_copy(encoder)
        self.trainable: set[Tensor] = {p for p in self.model.parameters() if p.requires_grad}
        with self._fake_tensors:
            for weight in self.trainable:  # `resident_bytes` counts the gradients.
                weight.grad = torch.empty_like(weight)

    def resident_bytes(self, world_size: int) -> int:
        """The weights, gradients, Adam's two moments, EMA, DDP's buckets and encoder."""
        copies = 4 + bool(self.recipe.ema) + (world_size > 1)
        encoder = sum(tensor.nbytes for tensor in _tensors(self.encoder)) if self.encoder else 0
        return copies * sum(tensor.nbytes for tensor in _tensors(self.model)) + encoder

    def training_peak(self, stage: Stage, checkpoint_activations: bool, use_refiner: bool) -> int:
        """The peak of one sample's forward and backward pass."""
        set_trained_parts(self.model, stage, self.trainable)
        self.model.checkpoint_activations(checkpoint_activations)
        for module in self.model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()  # In training mode, it refuses a single pooled sample.
        return self._peak(stage.crop, use_refiner)

    def validation_peak(self, use_refiner: bool) -> int:
        """The peak of restoring one whole image."""
        self.model.eval()
        with torch.no_grad():
            return self._peak(None, use_refiner)

    def _peak(self, crop: int | None, use_refiner: bool) -> int:
        with self._fake_tensors, PeakTracker() as tracker:
            batch = random_batch(self.recipe, crop, 1, CPU)
            with autocast(CPU, self.precision):
                restored = self.model(batch.input, priors_of(batch, self.encoder), use_refiner)
            if restored.requires_grad:
                tensor_ssim(restored, batch.gt).backward()
        return tracker.peak

    def _fake_copy(self, module: nn.Module) -> Any:
        fakes: dict[int, Tensor] = {}
        with self._fake_tensors:
            for real in _tensors(module):
                fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype)
                is_parameter = isinstance(real, nn.Parameter)
                fakes[id(real)] = nn.Parameter(fake, real.requires_grad) if is_parameter else fake
        return copy.deepcopy(module, fakes)


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())
