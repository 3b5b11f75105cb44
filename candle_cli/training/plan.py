"""Fitting each stage to the device: its micro-batch, and whether it checkpoints activations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import nn

from candle_cli.errors import CandleError, first_line
from candle_cli.models.contract import declaring
from candle_cli.models.model import Model
from candle_cli.runtime.devices import free_memory, main_memory
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training.memory import MemoryCount
from candle_cli.training.recipe import Recipe, Stage
from candle_cli.training.step import TrainingStep

GIB = 2**30
CONTEXT = GIB
"""What CUDA, cuDNN and NCCL take for themselves."""
ALLOWANCE = 1.1
"""For the allocator's gaps, and for the kernels' workspaces."""
SMALL_BATCH_PIXELS = 256 * 256


@dataclass(frozen=True)
class Fit:
    micro_batch: int
    checkpoint_activations: bool
    gigabytes: float | None = None
    """The peak on one device, in GiB. None if it was not counted."""


def device_memory(device: torch.device, processes: int) -> float | None:
    """The bytes that one of this machine's processes may take, its context included."""
    if (free := free_memory(device)) is not None:
        return free + CONTEXT
    return (shared := main_memory()) and 0.75 * shared / processes


def candidates(stage: Stage, model: Model, processes: int) -> list[Fit]:
    """The ways to run a stage that its recipe allows, fastest first."""
    share = -(-stage.batch // processes)
    if stage.micro_batch or stage.accumulate:
        sizes = [min(share, stage.micro_batch or -(-share // (stage.accumulate or 1)))]
    else:
        sizes = sorted({-(-share // passes) for passes in range(1, share + 1)}, reverse=True)
    can_checkpoint = any(True for _ in declaring(model, "set_grad_checkpointing"))
    if stage.checkpoint_activations and not can_checkpoint:
        raise CandleError(
            f"stage {stage.name} asks for checkpoint_activations, and the network has no "
            "set_grad_checkpointing method; add one, or leave the setting out"
        )
    fixed = stage.checkpoint_activations
    modes = [False, True][: 1 + can_checkpoint] if fixed is None else [fixed]
    fits = [Fit(size, mode) for mode in modes for size in sizes]
    # Splitting a batch changes BatchNorm's statistics, so that comes last.
    return sorted(fits, key=lambda fit: -fit.micro_batch) if has_batch_norm(model) else fits


def has_batch_norm(model: nn.Module) -> bool:
    return any(isinstance(part, nn.modules.batchnorm._BatchNorm) for part in model.modules())


def refining(stages: Sequence[Stage], from_start: bool) -> Iterator[tuple[Stage, bool]]:
    """Each stage, and whether the refiner runs in it."""
    for stage in stages:
        from_start |= stage.trains != "backbone"
        yield stage, from_start


def plan_memory(
    recipe: Recipe,
    model: Model,
    precision: str,
    memory: float | None,
    processes: int = 1,
    refines: bool = False,
    progress: Progress = SILENT,
) -> list[Fit]:
    """For each stage, the fastest way that fits in `memory` bytes."""
    choices = [candidates(stage, model, processes) for stage in recipe.stages]
    try:
        count = MemoryCount(recipe, model, precision, processes)
        sample, validation = cache(count.sample), cache(count.validation)
        plan = []
        stages = progress.track("planning memory", refining(recipe.stages, refines), len(choices))
        for (stage, refined), fits in zip(stages, choices, strict=True):
            for fit in fits:
                peak = fit.micro_batch * sample(stage, fit.checkpoint_activations, refined)
                need = CONTEXT + ALLOWANCE * (count.resident + max(peak, validation(refined)))
                if memory is None or need <= memory:
                    break
            plan.append(replace(fit, gigabytes=int(100 * need / GIB) / 100))
    except CandleError:
        raise
    except Exception as error:  # Code that looks at its tensors' values fails in many ways.
        progress.notice(f"this network's memory cannot be counted ahead: {first_line(error)}")
        return [fits[0] for fits in choices]
    return plan


def plan_for_device(
    step: TrainingStep, processes: int, per_node: int, progress: Progress, *, count: bool = False
) -> list[Fit]:
    """The plan for the device that `step` is on. Small runs on a CPU are counted only if asked."""
    recipe, model, device = step.recipe, step.model, step.device
    pixels = max(stage.batch * stage.crop**2 for stage in recipe.stages)
    if device.type == "cpu" and pixels <= SMALL_BATCH_PIXELS and not count:
        plan = [candidates(stage, model, processes)[0] for stage in recipe.stages]
    else:
        memory = device_memory(device, per_node)
        if memory and device.type == "cuda":
            memory += torch.cuda.memory_allocated(device)  # The count includes the weights.
        plan = plan_memory(recipe, model, step.precision, memory, processes, step.refines, progress)
        if memory and device.type != "cuda":  # On CUDA, the probe has the last word.
            check_fits(recipe, plan, memory)
    for stage, fit in zip(recipe.stages, plan, strict=True):
        if has_batch_norm(model) and fit.micro_batch < stage.batch:
            progress.notice(
                f"in stage {stage.name}, BatchNorm sees {fit.micro_batch} of the {stage.batch} "
                "samples at a time, so the result depends on the devices and their memory"
            )
    return plan


def check_fits(recipe: Recipe, plan: Sequence[Fit], memory: float) -> None:
    for stage, fit in zip(recipe.stages, plan, strict=True):
        if (fit.gigabytes or 0) * GIB > memory:
            raise too_large(stage, fit, memory)


def too_large(stage: Stage, fit: Fit, memory: float | None = None) -> CandleError:
    need = f"needs {fit.gigabytes:.2f} GiB" if memory and fit.gigabytes else "ran out of memory"
    have = f", and there are {memory / GIB:.2f}" if memory else ""
    keys = ("micro_batch", "accumulate", "checkpoint_activations")
    fixed = [key for key in keys if getattr(stage, key) is not None]
    free = f"--set stages.{stage.name}.{fixed[0]}=auto, or " if fixed else ""
    return CandleError(
        f"stage {stage.name} {need} with a micro-batch of {fit.micro_batch}{have}.\n"
        f"Use {free}a smaller stages.{stage.name}.crop, model.working_size or network"
    )
