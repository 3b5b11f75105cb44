"""Setting a run up: everything that can fail does so here, before step 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from candle_cli.checkpoints.store import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.metrics.networks import load_lpips
from candle_cli.runtime.devices import is_out_of_memory
from candle_cli.runtime.files import make_output_folder, to_json, write_text
from candle_cli.runtime.parallel import core_count
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.records import TrainingRecord
from candle_cli.runtime.weight_files import load_strictly
from candle_cli.training.distributed import Cluster
from candle_cli.training.recipe import Recipe, Stage
from candle_cli.training.samples import Crops, load_batches
from candle_cli.training.state import STATE_FILE, RunState
from candle_cli.training.step import TrainingStep
from candle_cli.training.trainer import Outcome, Trainer
from candle_cli.training.training_data import TrainingData, gather


@dataclass(frozen=True)
class RunOptions:
    """How a run uses the machine. None of it changes what is learned."""

    device: str = "auto"
    devices: int = 1
    nodes: int = 1
    workers: int | None = None
    """Loader processes for each device. By default, the spare cores on a GPU and none on a CPU."""
    resume: bool = False
    metric_weights: Path | None = None

    def cluster(self) -> Cluster:
        return Cluster(self.device, self.devices, self.nodes)


def check_run_folder(folder: Path, data: Sequence[Path], options: RunOptions) -> None:
    if (folder / STATE_FILE).exists() and not options.resume:
        raise CandleError(
            f"{folder} already holds a run; continue it with --resume, or choose another folder"
        )
    make_output_folder(folder, apart_from=data)


def train(
    folders: Sequence[Path],
    folder: Path,
    recipe: Recipe,
    init: Checkpoint | None = None,
    options: RunOptions = RunOptions(),
    progress: Progress = SILENT,
) -> Outcome | None:
    """Returns the outcome in the leading process, and None in the others."""
    check_run_folder(folder, folders, options)
    cluster = options.cluster()
    progress = progress if cluster.leads else SILENT
    with cluster.leader_first():
        data = gather(folders, recipe, cluster.device, progress)
    outcome = set_up(data, folder, recipe, init, options, cluster, progress).run()
    cluster.close()
    return outcome if cluster.leads else None


def set_up(
    data: TrainingData,
    folder: Path,
    recipe: Recipe,
    init: Checkpoint | None,
    options: RunOptions,
    cluster: Cluster,
    progress: Progress,
) -> Trainer:
    for stage in recipe.stages:
        if stage.batch < cluster.size:
            raise CandleError(
                f"stage {stage.name} has a batch of {stage.batch} for {cluster.size} devices; "
                f"use --set 'stages.*.batch={cluster.size}'"
            )
    with cluster.leader_first():
        learner = _build_learner(recipe, init, options, cluster.device)
    if cluster.device.type == "cuda":
        for stage in recipe.stages:
            _rehearse(learner, data, stage, cluster.size)
    learner.refines = bool(init and init.config.refiner)

    if options.resume and (folder / STATE_FILE).exists():
        state, saved = RunState.read(folder)
        state.check_matches(recipe, data.counts)
        learner.load_state_dict(saved)
        progress.notice(f"resuming after step {state.step}")
    else:
        if options.resume:
            progress.notice(f"{folder} holds no saved state; starting from step 1")
        inherited = init.training if init else TrainingRecord(extra_data=False)
        state = RunState(recipe.document(), data.counts, inherited.document())
    if cluster.leads:
        write_text(folder / "recipe.json", to_json(recipe.document()) + "\n")

    spare = 0 if cluster.device.type == "cpu" else min(8, core_count() // cluster.local_size - 1)
    workers = max(0, spare) if options.workers is None else options.workers
    return Trainer(learner, data, state, cluster, folder, workers, progress)


def _build_learner(
    recipe: Recipe, init: Checkpoint | None, options: RunOptions, device: torch.device
) -> TrainingStep:
    needs_lpips = any(recipe.loss_of(stage).lpips for stage in recipe.stages)
    lpips = load_lpips(options.metric_weights) if needs_lpips else None
    encoder = recipe.model.load_encoder()
    torch.manual_seed(recipe.seed)
    model = recipe.model.build(encoder)
    if init:
        fresh = {} if init.config.refiner else model.state_dict()
        new_refiner = {key: value for key, value in fresh.items() if key.startswith("refiner.")}
        load_strictly(
            model, new_refiner | init.weights, f"--init does not fit the recipe {recipe.name}"
        )
    return TrainingStep(recipe, model, encoder, lpips, device)


def _rehearse(learner: TrainingStep, data: TrainingData, stage: Stage, devices: int) -> None:
    """One pass of a stage, so that a late stage cannot run out of memory days from now."""
    count = -(-stage.batch // (devices * stage.accumulate))
    crops = Crops(data.training, data.weights, stage.crop, 0)
    learner.begin(stage)
    try:
        learner.accumulate(next(load_batches(crops, [range(count)], 0, learner.device)))
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise CandleError(
            f"stage {stage.name} does not fit in memory; raise stages.{stage.name}.accumulate, "
            f"or set stages.{stage.name}.checkpoint_activations=true"
        ) from error
    learner.model.zero_grad()
