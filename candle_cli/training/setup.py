"""Setting up a run, for `train`, its dry run and `finetune`.

Whatever can fail should fail in `setup_run`, before step 1 and before any file is replaced.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from candle_cli.checkpoints.assets import NO_ASSETS, Assets, find_checkpoint
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError
from candle_cli.imaging.tensors import CPU
from candle_cli.models.external import CustomConfig
from candle_cli.models.model import Model
from candle_cli.models.restormer.strips import convert_to_strips
from candle_cli.models.trial import try_network
from candle_cli.runtime.devices import choose_devices, choose_precision
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.seeds import seed_everything
from candle_cli.runtime.user_code import open_source, split_reference
from candle_cli.storage.records import TrainingRecord
from candle_cli.storage.torch_files import load_strictly
from candle_cli.training.continuation import locations, open_start, resumed_recipe
from candle_cli.training.distributed import ProcessGroup, process_group
from candle_cli.training.memory import (
    plan_for_device,
    plan_for_gpu_size,
    probe_plans,
    probe_validation,
    time_steps,
)
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_io import RecipeLike, references_in
from candle_cli.training.run_folder import RunFolder, begin_run, lock_run_folder
from candle_cli.training.samples import Crops, Request
from candle_cli.training.state import STATE_FILE, RunState, SavedRun, read_saved_run
from candle_cli.training.summary import header_lines, summarise_run, summarise_stages
from candle_cli.training.trainer import Trainer, TrainingRun
from candle_cli.training.training_data import TrainingData, as_saved, gather, with_starting_weights
from candle_cli.training.validation import Validator


@dataclass(frozen=True)
class RunOptions:
    """How a run uses the machine and its folder. These options do not change what it learns."""

    device: str = "auto"
    devices: int = 1
    nodes: int = 1
    workers: int | None = None
    """Data loader processes per device. By default, the spare cores on a GPU, and 0 on a CPU."""
    resume: bool = False
    overwrite: bool = False
    compiled: bool = False
    metric_weights: Path | None = None
    dry_run: bool = False
    """Check and plan, without training."""
    memory: float | None = None
    """In a dry run, plan for a GPU of this many GiB instead of this machine's device."""

    def __post_init__(self) -> None:
        if self.memory is not None and not (self.dry_run and self.memory > 0):
            raise CandleError("memory is the size in GiB of a GPU to plan for, and needs a dry run")

    def run_to_resume(self, output: Path) -> SavedRun | None:
        return read_saved_run(output) if self.resume and (output / STATE_FILE).exists() else None


def run_training(
    folders: Sequence[Path],
    output: Path,
    recipe: RecipeLike | None,
    *,
    overrides: Sequence[str] = (),
    init: str | Path | None = None,
    assets: Assets = NO_ASSETS,
    options: RunOptions = RunOptions(),
    progress: Progress = SILENT,
) -> dict[str, Any] | None:
    """The `train` command. Returns its JSON in the main process, and None in the others."""
    overrides = [*overrides, *locations(assets.encoder_weights, assets.depth_model)]
    checkpoint = None
    if saved := options.run_to_resume(output):
        settings = resumed_recipe(saved.state.recipe, recipe, overrides, assets.code)
    else:
        settings, checkpoint = open_start(recipe, init, overrides, assets, progress)

    def load_data(device: torch.device, progress: Progress) -> TrainingData:
        return gather(folders, settings, device, progress, dry_run=options.dry_run)

    inputs = [*folders, find_checkpoint(init)] if checkpoint else folders
    with setup_run(
        output, settings, load_data, checkpoint, saved, options, progress, inputs=inputs
    ) as run:
        if checkpoint and not options.dry_run:
            run.starting_scores()
        result = run.summary if options.dry_run else asdict(run.train())
    return result | {"output": str(output)} if run.group.is_main else None


@contextmanager
def setup_run(
    output: Path,
    recipe: Recipe,
    load_data: Callable[[torch.device, Progress], TrainingData],
    init: Checkpoint | None = None,
    saved: SavedRun | None = None,
    options: RunOptions = RunOptions(),
    progress: Progress = SILENT,
    *,
    command: str = "train",
    inputs: Sequence[Path] = (),
    extra_files: Sequence[str] = (),
) -> Iterator[TrainingRun]:
    """Build a run that is ready for step 1. A script with its own `TrainingData` writes:

        with setup_run(output, recipe, lambda device, progress: data) as run:
            outcome = run.train()

    `init` has the weights to start from, and `saved` is `options.run_to_resume(output)`. `inputs`
    are the paths that the command reads, and `extra_files` are its own files in `output`.
    A dry run starts no other process and writes nothing to `output`.
    """
    if saved:
        saved.state.check_recipe(recipe)
    with ExitStack() as stack:
        # The processes and the output folder.
        locked = None
        if options.dry_run:
            device = CPU if options.memory else choose_devices(options.device, options.devices)[0]
            group = ProcessGroup(device, options.devices * options.nodes, options.devices)
            if (output / STATE_FILE).exists() and not (options.resume or options.overwrite):
                progress.notice(
                    f"{output} already holds a run, so training needs --resume or --overwrite"
                )
        else:
            group = stack.enter_context(
                process_group(options.device, options.devices, options.nodes)
            )
            if group.is_main:
                locked = stack.enter_context(
                    lock_run_folder(
                        output, command, inputs, options.resume, options.overwrite, progress
                    )
                )
            else:
                progress = SILENT
        _check_batch_sizes(recipe, group.world_size)
        _warn_about_network(recipe, None if saved else init, progress)

        # The data and the model. The main process goes first, to download and fill the caches.
        with group.main_first():
            if saved:
                state = saved.state
                data = as_saved(partial(load_data, group.device), state.fingerprint, progress)
                state.check_data(data, progress)
            else:
                data = load_data(group.device, progress)
                inherited = init.training if init else TrainingRecord(extra_data=False)
                state = RunState(recipe.document(), data.counts, inherited.document())
            data = with_starting_weights(data, TrainingRecord(**state.inherited), recipe, progress)
            state.record_data(data)
            encoder, problems = _load_encoder(recipe, options, progress)
            model = build_model(recipe, encoder or recipe.model.meta_encoder(), init, saved)
            if not options.memory:  # The network may need the GPU that is only being planned for.
                recipe = _tried(recipe, model, encoder, group.device)
                state.recipe = recipe.document()
            trainer = Trainer(recipe, model, encoder, group, options.metric_weights)
            validator = Validator(
                trainer.evaluate, data.validation, recipe, group, options.metric_weights
            )
        trainer.use_refiner = bool(init and init.config.refiner)
        if saved:
            trainer.load_state_dict(saved.trainer)
            saved.trainer.clear()  # This frees up to four times the model's size.

        # The micro-batch of each stage.
        if options.memory:
            plans = plan_for_gpu_size(
                recipe, model, options.memory, group.world_size, trainer.use_refiner, progress
            )
        else:
            plans = plan_for_device(trainer, progress, always_estimate=options.dry_run)
        step_seconds = []
        if trainer.has_loss_on_outputs and not options.dry_run:
            time_steps(trainer, plans)  # Such a loss can only be checked with the network.
        if options.dry_run:
            for source in data.training:  # Load one sample, to check that it can be read.
                Crops([source], (), recipe.stages[0].crop, 0).micro_batches(Request(0, range(1), 1))
            step_seconds = [] if options.memory else time_steps(trainer, plans)
        elif options.compiled:
            trainer.compile()
            if group.device.type == "cuda":  # Compiled code may need more memory.
                plans = probe_plans(trainer, start=plans)
        elif group.device == CPU:
            convert_to_strips(trainer.eval_model)  # This makes validation faster.
        if step_seconds or not options.dry_run:  # A dry run skips a network too large to time.
            probe_validation(trainer, data.validation)

        workers = _default_workers(group) if options.workers is None else options.workers
        summary = summarise_run(trainer, data, options.memory)
        summary |= summarise_stages(recipe, plans, sum(state.pair_counts), step_seconds)
        summary |= {"workers": None if options.memory else workers, "problems": problems}
        group.barrier()  # The others wait here with no time limit, which NCCL's calls do have.

        # All checks have passed, so the run may replace an earlier run's files.
        folder = None
        if locked:
            for line in header_lines(summary):
                progress.line(line)
            if saved:
                progress.notice(f"resuming after step {state.step}, with the run's stored recipe")
            elif options.resume:
                progress.notice("there is no saved state to resume; starting from step 1")
            begin_run(locked, resuming=saved is not None, extra_files=extra_files)
            folder = RunFolder(locked, recipe, state, validator.best_metric, progress)
            stack.enter_context(closing(folder))
            folder.keep_code(_users_files(recipe))
        yield TrainingRun(
            trainer, validator, data, plans, state, summary, folder, workers, progress
        )


def build_model(
    recipe: Recipe, encoder: Encoder | None, init: Checkpoint | None, saved: SavedRun | None = None
) -> Model:
    """Build the recipe's model. A new run loads the weights of `init` into it."""
    seed_everything(recipe.seed)
    weights = saved.trainer["model"] if saved else init.weights if init else None
    model = recipe.model.build(encoder, weights)
    if init and not saved:
        # `init` may lack weights that do not change its output: a new refiner, or all zeros.
        optional = {
            key: value
            for key, value in model.state_dict().items()
            if (key.startswith("refiner.") and not init.config.refiner)
            or (key not in init.weights and not value.any())
        }
        mismatch = f"--init does not fit the network of the recipe {recipe.name}"
        load_strictly(model, optional | init.weights, mismatch)
    return model


def _tried(recipe: Recipe, model: Model, encoder: Encoder | None, device: torch.device) -> Recipe:
    """The recipe, with what a trial of the user's network has found out."""
    config = try_network(
        recipe.model,
        model,
        encoder.to(device) if encoder else None,
        device,
        precision=choose_precision(recipe.precision, device),
        more_sides=[stage.crop for stage in recipe.stages],
    )
    return recipe.model_copy(update={"model": config})


def _warn_about_network(recipe: Recipe, init: Checkpoint | None, progress: Progress) -> None:
    network, start = recipe.model.network, init.config.network if init else None
    if not isinstance(network, CustomConfig):
        return
    if remark := network.misnamed_priors():
        progress.notice(remark)
    if isinstance(start, CustomConfig) and (warning := network.changes_since(start.files)):
        progress.notice(warning)


def _users_files(recipe: Recipe) -> dict[str, bytes]:
    """The text of every file that the recipe's network, losses and metrics import."""
    network = recipe.model.network
    texts = network.code_files().texts if isinstance(network, CustomConfig) else {}
    for reference in references_in(recipe.document() | {"model": None}):
        source, name = split_reference(reference)
        own = open_source(source).files().texts
        has_clash = any(texts.get(path, text) != text for path, text in own.items())
        texts |= {f"{name}/{path}" if has_clash else path: text for path, text in own.items()}
    return texts


def _load_encoder(
    recipe: Recipe, options: RunOptions, progress: Progress
) -> tuple[Encoder | None, list[str]]:
    """Returns the encoder and any problems. Planning for another GPU works without its weights."""
    try:
        return recipe.model.load_encoder(), []
    except CandleError as error:
        if not options.memory:
            raise
        progress.notice(f"training cannot start on this machine: {error}")
        return None, [str(error)]


def _check_batch_sizes(recipe: Recipe, world_size: int) -> None:
    for stage in recipe.stages:
        if stage.batch < world_size:
            raise CandleError(
                f"stage {stage.name} has a batch of {stage.batch} for {world_size} devices; "
                f"use --set 'stages.*.batch={world_size}'"
            )


def _default_workers(group: ProcessGroup) -> int:
    return 0 if group.device.type == "cpu" else min(8, group.cores - 1)
