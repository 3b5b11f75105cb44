"""Checking and planning a run without training, and without writing to its folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.imaging.tensors import CPU
from candle_cli.models.model import Model
from candle_cli.runtime.devices import choose_devices, device_name
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training.distributed import Cluster
from candle_cli.training.launch import RunOptions, Saved, build_model, check_batches
from candle_cli.training.plan import GIB, Fit, check_fits, plan_for_device, plan_memory
from candle_cli.training.probe import confirm, seconds_per_step
from candle_cli.training.recipe import Recipe
from candle_cli.training.samples import Crops, Request
from candle_cli.training.state import STATE_FILE
from candle_cli.training.step import TrainingStep
from candle_cli.training.summary import describe_run, describe_stages
from candle_cli.training.training_data import gather
from candle_cli.training.validation import Validator

_TIMED_ON_A_CPU = 4
"""Stages of more GiB than this would take minutes to time."""


def dry_run(
    folders: Sequence[Path],
    folder: Path,
    recipe: Recipe,
    init: Checkpoint | None,
    options: RunOptions,
    memory: float | None = None,
    progress: Progress = SILENT,
    saved: Saved | None = None,
) -> dict[str, Any]:
    """`memory` plans for a card of that many GiB, in place of this machine's device."""
    processes = options.devices * options.nodes
    check_batches(recipe, processes)
    if (folder / STATE_FILE).exists() and not (options.resume or options.overwrite):
        progress.notice(f"{folder} already holds a run, so training needs --resume or --overwrite")
    device = CPU if memory else choose_devices(options.device, options.devices)[0]
    data = gather(folders, recipe, device, progress, dry_run=True)
    if saved:
        saved[0].check_recipe(recipe)
        saved[0].check_data(data, progress)
    for source in data.training:
        Crops([source], (), recipe.stages[0].crop, 0).micro_batches(Request(0, range(1), 1))

    encoder, problems = None, []
    try:
        encoder = recipe.model.load_encoder()
    except CandleError as error:
        if not memory:
            raise
        # Planning for another machine needs only the encoder's shape.
        problems.append(str(error))
        progress.notice(f"training cannot start on this machine: {error}")
    model = build_model(recipe, encoder or recipe.model.meta_encoder(), init, saved)
    step = TrainingStep(recipe, model, encoder, Cluster(device), options.metric_weights)
    step.refines = saved[1]["refines"] if saved else bool(init and init.config.refiner)
    Validator(step, data.validation, options.metric_weights)

    seconds: list[float] = []
    if memory:
        name, precision = f"a card of {memory:g} GiB", card_precision(recipe)
        plan = plan_for_card(recipe, step.model, memory, processes, step.refines, progress)
    else:
        name, precision = device_name(device), step.precision
        plan = plan_for_device(step, processes, options.devices, progress, count=True)
        if device.type == "cuda":
            plan = confirm(step, plan, processes, progress)
        if device != CPU or all((fit.gigabytes or 0) < _TIMED_ON_A_CPU for fit in plan):
            seconds = seconds_per_step(step, plan, processes)
    pair_count = sum(saved[0].pair_counts if saved else data.counts)
    about = describe_run(recipe, model, data, name, processes, precision)
    return about | describe_stages(recipe, plan, pair_count, seconds) | {"problems": problems}


def card_precision(recipe: Recipe) -> str:
    return "bf16" if recipe.precision == "auto" else recipe.precision


def plan_for_card(
    recipe: Recipe,
    model: Model,
    gigabytes: float,
    processes: int = 1,
    refines: bool = False,
    progress: Progress = SILENT,
) -> list[Fit]:
    memory = gigabytes * GIB
    plan = plan_memory(recipe, model, card_precision(recipe), memory, processes, refines, progress)
    check_fits(recipe, plan, memory)
    return plan
