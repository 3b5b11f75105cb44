"""Setting a run up: everything that can fail does so here, before step 1."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError
from candle_cli.models.model import Model
from candle_cli.runtime.devices import device_name
from candle_cli.runtime.parallel import core_count
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.output_folder import OutputFolder, claim_folder
from candle_cli.storage.records import TrainingRecord
from candle_cli.storage.weight_files import load_strictly
from candle_cli.training.acceleration import compile_blocks
from candle_cli.training.distributed import Cluster, joining
from candle_cli.training.launchers import find_topology
from candle_cli.training.plan import plan_for_device
from candle_cli.training.probe import confirm
from candle_cli.training.recipe import Recipe
from candle_cli.training.run_folder import begin_run, check_unused
from candle_cli.training.state import STATE_FILE, RunState
from candle_cli.training.step import TrainingStep
from candle_cli.training.summary import describe_run, describe_stages, header_lines
from candle_cli.training.trainer import Outcome, Trainer
from candle_cli.training.training_data import TrainingData, gather
from candle_cli.training.validation import Validator

Saved = tuple[RunState, dict[str, Any]]


@dataclass(frozen=True)
class RunOptions:
    """How a run uses the machine and its folder. None of it changes what is learned."""

    device: str = "auto"
    devices: int = 1
    nodes: int = 1
    workers: int | None = None
    """Loader processes for each device. By default, the spare cores on a GPU and none on a CPU."""
    resume: bool = False
    metric_weights: Path | None = None
    overwrite: bool = False
    compiled: bool = False

    def saved_in(self, folder: Path) -> Saved | None:
        """The run to resume, if there is one and it is wanted."""
        return RunState.read(folder) if self.resume and (folder / STATE_FILE).exists() else None


@dataclass(frozen=True)
class Run:
    """One process's view of a run that holds its folder."""

    cluster: Cluster
    folder: OutputFolder | None
    """None in all but the main process."""
    options: RunOptions
    progress: Progress
    saved: Saved | None

    def trainer(self, data: TrainingData, recipe: Recipe, init: Checkpoint | None) -> Trainer:
        """Checks and plans, and writes nothing."""
        cluster, options, progress = self.cluster, self.options, self.progress
        check_batches(recipe, cluster.size)
        inherited = init.training if init else TrainingRecord(extra_data=False)
        state = RunState(recipe.document(), data.counts, inherited.document())
        if self.saved:
            state = self.saved[0]
            state.check_data(data, progress)
        state.take(data)
        with cluster.main_first():
            encoder = recipe.model.load_encoder()
            model = build_model(recipe, encoder, init, self.saved)
            step = TrainingStep(recipe, model, encoder, cluster, options.metric_weights)
            validator = Validator(step, data.validation, options.metric_weights)
        step.refines = bool(init and init.config.refiner)
        if self.saved:
            step.load_state_dict(self.saved[1])
            self.saved[1].clear()  # It is as large as the model, four times over.
        plan = plan_for_device(step, cluster.size, cluster.per_node, progress)
        if options.compiled:
            compile_blocks(model)
        if cluster.device.type == "cuda":
            plan = confirm(step, plan, cluster.size, progress)

        about = describe_run(
            recipe, model, data, device_name(cluster.device), cluster.size, step.precision
        )
        for line in header_lines(about | describe_stages(recipe, plan, sum(state.pair_counts))):
            progress.line(line)
        if self.saved:
            progress.notice(f"resuming after step {state.step}, on the recipe that the run stored")
        elif options.resume:
            progress.notice("there is no saved state to resume; starting from step 1")
        spare = 0 if cluster.device.type == "cpu" else min(8, core_count() // cluster.per_node - 1)
        workers = max(0, spare) if options.workers is None else options.workers
        return Trainer(step, validator, data, plan, state, workers, progress)

    def begin(self, also: Sequence[str] = ()) -> None:
        """Clear out an earlier run's files, unless it is being resumed."""
        if self.folder:
            begin_run(self.folder, resuming=self.saved is not None, also=also)


@contextmanager
def opening_run(
    command: str,
    inputs: Sequence[Path],
    folder: Path,
    recipe: Recipe,
    options: RunOptions,
    progress: Progress,
    saved: Saved | None = None,
) -> Iterator[Run]:
    if saved := saved or options.saved_in(folder):
        saved[0].check_recipe(recipe)
    topology = find_topology(options.devices, options.nodes)
    with joining(options.device, topology, progress) as cluster, ExitStack() as stack:
        output = None
        if cluster.is_main:
            output = stack.enter_context(
                claim_folder(
                    folder, command, inputs, overwrite=options.overwrite, progress=progress
                )
            )
            check_unused(output, resume=options.resume, overwrite=options.overwrite)
        yield Run(cluster, output, options, progress if cluster.is_main else SILENT, saved)


def train(
    folders: Sequence[Path],
    folder: Path,
    recipe: Recipe,
    init: Checkpoint | None = None,
    options: RunOptions = RunOptions(),
    progress: Progress = SILENT,
    *,
    also_read: Sequence[Path] = (),
    saved: Saved | None = None,
) -> Outcome | None:
    """Returns the outcome in the main process, and None in the others."""
    with opening_run(
        "train", [*folders, *also_read], folder, recipe, options, progress, saved
    ) as run:
        with run.cluster.main_first():
            data = gather(folders, recipe, run.cluster.device, run.progress)
        trainer = run.trainer(data, recipe, init)
        run.begin()
        outcome = trainer.run(run.folder)
    return outcome if run.cluster.is_main else None


def check_batches(recipe: Recipe, processes: int) -> None:
    for stage in recipe.stages:
        if stage.batch < processes:
            raise CandleError(
                f"stage {stage.name} has a batch of {stage.batch} for {processes} devices; "
                f"use --set 'stages.*.batch={processes}'"
            )


def build_model(
    recipe: Recipe, encoder: Encoder | None, init: Checkpoint | None, saved: Saved | None = None
) -> Model:
    torch.manual_seed(recipe.seed)
    weights = saved[1]["model"] if saved else init.weights if init else None
    model = recipe.model.build(encoder, weights)
    if init and not saved:
        # What the weights lack may start afresh if that changes nothing: a refiner, or zeros.
        fresh = {
            key: value
            for key, value in model.state_dict().items()
            if (key.startswith("refiner.") and not init.config.refiner) or not value.any()
        }
        mismatch = f"--init does not fit the network of the recipe {recipe.name}"
        load_strictly(model, fresh | init.weights, mismatch)
    return model
