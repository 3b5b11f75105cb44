"""Trial passes on the real device, before step 1: whether a stage fits, and how fast it runs."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from candle_cli.runtime.devices import is_out_of_memory, synchronise
from candle_cli.runtime.progress import Progress
from candle_cli.training.memory import random_batch
from candle_cli.training.plan import Fit, candidates, too_large
from candle_cli.training.recipe import Stage
from candle_cli.training.step import TrainingStep


@contextmanager
def _leaving_no_trace(step: TrainingStep) -> Iterator[None]:
    refines, buffers = step.refines, [(b, b.clone()) for b in step.model.buffers()]
    try:
        yield
    finally:
        step.refines = refines
        step.model.zero_grad()
        for buffer, before in buffers:
            buffer.copy_(before)


def _seconds(step: TrainingStep, stage: Stage, fit: Fit) -> float:
    step.begin(stage, fit.checkpoint_activations, alone=True)
    batch = random_batch(step.recipe, stage.crop, fit.micro_batch, step.device)
    started = time.perf_counter()
    step.backward(batch)
    synchronise(step.device)
    return time.perf_counter() - started


def confirm(step: TrainingStep, plan: list[Fit], processes: int, progress: Progress) -> list[Fit]:
    """Try each stage, so that a late one cannot run out of memory days from now.

    Where the count was too low, the next slower way is taken.
    """
    confirmed = []
    with _leaving_no_trace(step):
        # Room for what the optimisers and DistributedDataParallel have yet to allocate.
        copies = 2 * (not step.optimisers[0].state) + (processes > 1)
        reserved = [torch.empty_like(p) for p in step.model.parameters() for _ in range(copies)]
        for stage, planned in zip(step.recipe.stages, plan, strict=True):
            fits = candidates(stage, step.model, processes)
            later = fits[fits.index(Fit(planned.micro_batch, planned.checkpoint_activations)) + 1 :]
            fit = next((fit for fit in (planned, *later) if _fits(step, stage, fit)), None)
            if fit is None:
                raise too_large(stage, fits[-1])
            if fit is not planned:
                progress.notice(
                    f"stage {stage.name} ran out of memory as planned, and was refitted"
                )
            confirmed.append(fit)
        del reserved
    return confirmed


def _fits(step: TrainingStep, stage: Stage, fit: Fit) -> bool:
    try:
        _seconds(step, stage, fit)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return False
    return True


def seconds_per_step(step: TrainingStep, plan: list[Fit], processes: int) -> list[float]:
    """Of each stage's forward and backward passes, after one pass to warm up."""
    with _leaving_no_trace(step):
        return [
            min(_seconds(step, stage, fit) for _ in range(2))
            * -(-stage.batch // processes)
            / fit.micro_batch
            for stage, fit in zip(step.recipe.stages, plan, strict=True)
        ]
