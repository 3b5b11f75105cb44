"""Setting up a run in three steps, which `train` and `finetune` share.

1. `build_run` finds the data, and builds the model, the losses and the metrics.
2. `plan_run` chooses the micro-batches, and tries every stage. A dry run stops here.
3. `start_run` begins to write to the run's folder.

Whatever can fail should fail in the first two, before any file is replaced.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from candle_cli.checkpoints.assets import NO_ASSETS, Assets
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.checkpoints.local_files import LocalFiles
from candle_cli.checkpoints.own_code import refuse_edited_code
from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError
from candle_cli.imaging.tensors import CPU
from candle_cli.models.external import OwnNetwork
from candle_cli.models.model import Model
from candle_cli.models.restormer.strips import convert_to_strips
from candle_cli.models.trial import failure_in, try_model
from candle_cli.runtime.code_roots import source_hash
from candle_cli.runtime.devices import choose_devices, choose_precision
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.output_folder import OutputFolder
from candle_cli.storage.records import Lineage, TrainingRecord
from candle_cli.training.augmentation import Augmentation
from candle_cli.training.continuation import asset_overrides, open_start, resumed_recipe
from candle_cli.training.distributed import ProcessGroup, process_group
from candle_cli.training.memory import (
    GIB,
    check_token_mixing,
    estimate_plans,
    plan_for_device,
    probe_plans,
    probe_validation,
    time_steps,
)
from candle_cli.training.old_runs import find_data_again
from candle_cli.training.options import RunOptions
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_io import RecipeLike
from candle_cli.training.run_folder import RunFolder, begin_run, lock_run_folder
from candle_cli.training.samples import Crops
from candle_cli.training.splits import (
    Split,
    choose_splits,
    split_data_sets,
    without_seen_validation,
)
from candle_cli.training.starting_weights import (
    build_model,
    has_trained_refiner,
    untrained_prefixes,
)
from candle_cli.training.state import STATE_FILE, RunState, SavedRun, read_saved_run
from candle_cli.training.summary import header_lines, summarise
from candle_cli.training.trainer import Trainer, TrainingRun
from candle_cli.training.training_data import TrainingData, load_splits, with_starting_weights
from candle_cli.training.users_code import UsersCode
from candle_cli.training.validation import Validator

Retrieve = Callable[[list[Split], torch.device, Progress], list[Split]]
Summary = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """What a run is to do."""

    output: Path
    recipe: Recipe
    data: Sequence[Path] | TrainingData
    """The folders of the data sets, or a script's own sources."""
    init: Checkpoint | None = None
    saved: SavedRun | None = None
    """The run to resume."""
    command: str = "train"
    inputs: Sequence[Path] = ()
    """The paths that the command reads. They are never replaced."""
    retrieve: Retrieve | None = None
    search: Mapping[str, Any] = field(default_factory=dict)
    extra_files: Sequence[str] = ()
    """These three are for `finetune`: how it picks pairs, its settings for that, and its files."""


def run_training(
    folders: Sequence[Path],
    output: Path,
    recipe: RecipeLike | None,
    *,
    overrides: Sequence[str] = (),
    init: str | Path | None = None,
    fresh: Sequence[str] = (),
    assets: Assets = NO_ASSETS,
    options: RunOptions,
    progress: Progress = SILENT,
) -> dict[str, Any] | None:
    """The `train` command. Returns its JSON in the main process, and None in the others."""
    overrides, checkpoint = [*overrides, *asset_overrides(assets)], None
    overrides += [f"fresh={json.dumps(list(fresh), ensure_ascii=False)}"] if fresh else []
    if saved := run_to_resume(output, options):
        settings = resumed_recipe(output, saved.state.recipe, recipe, overrides, assets.code)
    else:
        settings, checkpoint = open_start(recipe, init, overrides, assets, progress)
        _refuse_inherited_fresh(settings, checkpoint, overrides)
    inputs = [*folders, checkpoint.path] if checkpoint else folders
    job = Job(output, settings, folders, checkpoint, saved, inputs=inputs)
    if options.dry_run:
        return dry_run(job, options, progress)[1] | {"output": str(output)}
    with setup_run(job, options, progress) as run:
        outcome = run.train()
    known = {"output": str(output), "fresh": list(settings.fresh)}
    return asdict(outcome) | known if run.group.is_main else None


def _refuse_inherited_fresh(
    recipe: Recipe, init: Checkpoint | None, overrides: Sequence[str]
) -> None:
    """A run's own recipe.json still says `fresh`, and would wipe the part that the run trained."""
    is_asked_for = any(each.partition("=")[0].strip() == "fresh" for each in overrides)
    before = init.training.recipe.get("fresh") if init else None
    if recipe.fresh and not is_asked_for and before == list(recipe.fresh):
        raise CandleError(
            f"the recipe starts {' and '.join(recipe.fresh)} anew, as the run of --init did. To "
            "keep what that run has learned, add --set fresh=[]. To start again, add --fresh"
        )


def run_to_resume(output: Path, options: RunOptions) -> SavedRun | None:
    return read_saved_run(output) if options.resume and (output / STATE_FILE).exists() else None


def dry_run(job: Job, options: RunOptions, progress: Progress) -> tuple[TrainingRun, Summary]:
    """Build and plan a run. This starts no other process, and does not touch the run's folder."""
    if (job.output / STATE_FILE).exists() and not (options.resume or options.overwrite):
        progress.notice(f"{job.output} already holds a run; training needs --resume or --overwrite")
    device = CPU if options.memory else choose_devices(options.device, options.devices)[0]
    group = ProcessGroup(device, options.devices * options.nodes, options.devices)
    run = build_run(job, group, options, progress)
    return run, plan_run(run, options)


@contextmanager
def setup_run(job: Job, options: RunOptions, progress: Progress = SILENT) -> Iterator[TrainingRun]:
    """All three steps, in each process of the run. Call `train` on the result."""
    with ExitStack() as stack:
        group = stack.enter_context(process_group(options.device, options.devices, options.nodes))
        progress, locked = progress if group.is_main else SILENT, None
        if group.is_main:
            lock = lock_run_folder(
                job.output, job.command, job.inputs, options.resume, options.overwrite, progress
            )
            locked = stack.enter_context(lock)
        with group.main_first():  # The main process downloads, and fills the caches.
            run = build_run(job, group, options, progress)
        summary = plan_run(run, options)
        group.barrier()  # The others wait here with no time limit, which NCCL's calls do have.
        if locked:
            run.folder = stack.enter_context(closing(start_run(job, run, summary, locked)))
        yield run


def build_run(
    job: Job, group: ProcessGroup, options: RunOptions, progress: Progress
) -> TrainingRun:
    """Step 1. A resumed run is checked against its state, and a new one against its `init`."""
    recipe, init, saved = job.recipe, job.init, job.saved
    state = saved.state if saved else _new_state(job)
    if saved:
        state.check_settings(recipe, job.search)
        LocalFiles(**state.local_files).check(recipe.model)
    _check_batch_sizes(recipe, group.world_size)
    for part in recipe.model.own_parts.values():
        if isinstance(part, OwnNetwork) and (remark := part.misnamed_priors()):
            progress.notice(remark)
    augmentation = Augmentation(recipe.data.augment, has_geometry=recipe.model.geometry != "none")
    splits = _splits(job, state, progress)  # Before the model, which may need a long download.

    encoder, problems = _load_encoder(recipe, options, progress)
    model = build_model(recipe, encoder or recipe.model.meta_encoder(), init, saved)
    if not options.memory:  # The network may need the GPU that is only being planned for.
        recipe = _with_trial_results(recipe, model, encoder, group.device, progress)
    state.recipe = recipe.document()
    trainer = Trainer(
        recipe,
        model,
        encoder,
        group,
        options.metric_weights,
        from_weights=state.from_weights,
        untrained=state.untrained,
    )
    trainer.use_refiner = has_trained_refiner(recipe, init)
    if saved:
        trainer.load_state_dict(saved.trainer)
        saved.trainer.clear()  # This frees up to four times the model's size.
    code = UsersCode(recipe)
    present = {name: source_hash(text) for name, text in code.texts.items()}
    refuse_edited_code(state.code, present, job.output)
    refuse_edited_code(state.data_files, code.data_hashes(), job.output)
    state.data_files = code.data_hashes()

    data = _load_data(job, splits, state, code, group.device, options, progress)
    state.record_data(data)
    for source in data.training:  # Make one sample, to check the files and the augmentation.
        Crops([source], (), recipe.stages[0].crop, 0, augmentation).sample(0, 0)
    state.pair_counts = state.pair_counts or data.counts
    validator = Validator(trainer.evaluate, data.validation, recipe, group, options.metric_weights)
    return TrainingRun(trainer, validator, data, state, code, progress, problems)


def plan_run(run: TrainingRun, options: RunOptions) -> Summary:
    """Step 2. A dry run also times the stages, and a real one compiles the network."""
    trainer, data, group, progress = run.trainer, run.data, run.group, run.progress
    seconds: list[float] = []
    if options.memory:
        if run.recipe.precision == "auto":
            trainer.precision = "bf16"  # The GPU that is planned for is assumed to have it.
        plans = estimate_plans(trainer, options.memory * GIB, progress)
    elif options.dry_run:
        plans = plan_for_device(trainer, progress, always_estimate=True)
        if seconds := time_steps(trainer, plans):  # It skips a network that is too large to time.
            probe_validation(trainer, data.validation)
    else:
        plans = plan_for_device(trainer, progress)
        if trainer.has_loss_on_outputs:
            time_steps(trainer, plans)  # Such a loss can only be checked with the network.
        if options.compiled:
            trainer.compile()
            if group.device.type == "cuda":  # Compiled code may need more memory.
                plans = probe_plans(trainer, start=plans)
        elif group.device == CPU:
            convert_to_strips(trainer.eval_model)  # This makes validation faster.
        probe_validation(trainer, data.validation)
    check_token_mixing(run.recipe, plans)

    spare_cores = 0 if group.device.type == "cpu" else min(8, group.cores - 1)
    run.plans, run.workers = plans, spare_cores if options.workers is None else options.workers
    return summarise(run, options.memory, seconds)


def start_run(job: Job, run: TrainingRun, summary: Summary, locked: OutputFolder) -> RunFolder:
    """Step 3, in the main process. All checks have passed, so it may replace an earlier run."""
    for line in header_lines(summary):
        run.progress.line(line)
    if job.saved:
        run.progress.line(f"resuming after step {run.state.step}")
    begin_run(locked, resuming=job.saved is not None, extra_files=job.extra_files)
    folder = RunFolder(locked, run.recipe, run.state, run.validator.best_metric, run.progress)
    folder.keep_code(run.code.texts)
    return folder


def _new_state(job: Job) -> RunState:
    model, init = job.recipe.model, job.init
    if init:
        if not job.recipe.fresh:  # With --fresh, the user means to run other code.
            refuse_edited_code(init.config.code_hashes, model.code_hashes, init.path.parent)
        if init.config.encoder.name == model.encoder.name:
            init.local_files.check(model)
    return RunState(
        job.recipe.document(),
        [],
        (init.training if init else TrainingRecord(extra_data=False)).document(),
        from_weights=init is not None,
        untrained=untrained_prefixes(job.recipe, init) if init else [],
        local_files=LocalFiles().updated(model).document(),
        search=dict(job.search),
    )


def _splits(job: Job, state: RunState, progress: Progress) -> list[Split]:
    """The stored splits of a resumed run, or new ones. An old state has none."""
    if isinstance(job.data, TrainingData) or (job.saved and state.splits is None):
        return []
    if state.splits is None:
        return choose_splits(job.data, job.recipe, progress)
    if len(state.splits) != len(job.data):
        names = ", ".join(state.data_names)
        raise CandleError(f"cannot resume without the data that the run began with: {names}")
    return list(map(Split.from_document, state.splits, job.data))


def _load_data(
    job: Job,
    splits: list[Split],
    state: RunState,
    code: UsersCode,
    device: torch.device,
    options: RunOptions,
    progress: Progress,
) -> TrainingData:
    folders, recipe = job.data, job.recipe
    if isinstance(folders, TrainingData):
        return folders

    def load(splits: list[Split], progress: Progress) -> TrainingData:
        if job.retrieve and not any(split.retrieved for split in splits):
            splits = job.retrieve(splits, device, progress)
        return load_splits(splits, recipe, device, progress, dry_run=options.dry_run)

    if not job.saved:
        start = TrainingRecord(**state.inherited)
        trained_on = Lineage.of([start, *code.teachers().values()]).trained_on
        data = load(without_seen_validation(splits, trained_on, progress), progress)
        return with_starting_weights(data, start, recipe, progress)
    if splits:
        return load(splits, progress)
    share, relights = recipe.data.validation_share, bool(recipe.data.relight)
    return find_data_again(
        state, lambda: load(split_data_sets(folders, share, relights=relights), SILENT), progress
    )


def _with_trial_results(
    recipe: Recipe, model: Model, encoder: Encoder | None, device: torch.device, progress: Progress
) -> Recipe:
    """Run the user's parts once, and add their size multiples and imports to the recipe."""
    config = try_model(
        recipe.model,
        model,
        encoder.to(device) if encoder else None,
        device,
        more_sides=[stage.crop for stage in recipe.stages],
        unguided=bool(encoder) and not all(stage.guided for stage in recipe.stages),
    )
    precision = choose_precision(recipe.precision, device)
    if error := failure_in(precision, config, model, encoder, device):
        if recipe.precision != "auto":
            raise CandleError(f"{error}.\nUse --set precision=fp32") from error.__cause__
        progress.notice(f"training in fp32, because {error}")
        recipe = recipe.model_copy(update={"precision": "fp32"})
    return recipe.model_copy(update={"model": config})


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
