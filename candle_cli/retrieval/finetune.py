"""Retrieval finetuning: a short run at a low LR, on the pairs that look like the test inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from candle_cli.checkpoints.assets import NO_ASSETS, Assets, find_checkpoint
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.data.leakage import origins_of
from candle_cli.data.pairs import Pair, pairs_hash
from candle_cli.data.results import select_role
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.retrieval.search import Retrieval, SearchOptions, neighbour_files, retrieve
from candle_cli.runtime.devices import choose_device
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training.continuation import continuation, locations, resumed_recipe
from candle_cli.training.memory import plan_for_gpu_size
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_io import build_recipe
from candle_cli.training.run_folder import begin_run, lock_run_folder
from candle_cli.training.setup import RunOptions, build_model, setup_run
from candle_cli.training.summary import summarise_stages
from candle_cli.training.trainer import RunOutcome
from candle_cli.training.training_data import (
    Split,
    TrainingData,
    check_weights,
    data_provenance,
    names_of,
    one_scene,
    pair_source,
    split_pairs,
)

RETRIEVED_FRACTION = 0.8
"""The fraction of samples from retrieved pairs. The rest of the pool limits forgetting."""
STEPS = 200


def finetuning_recipe(
    checkpoint: Checkpoint, overrides: Sequence[str] = (), code: Sequence[str] = ()
) -> Recipe:
    """One short stage, with the settings that the model was trained with."""
    recipe = continuation(checkpoint, "finetune")
    recipe["stages"][0] |= {"epochs": None, "steps": STEPS}
    recipe["data"]["extra"] = checkpoint.training.recipe.get("data", {}).get("extra")
    return build_recipe(recipe, {}, overrides, code, "the finetuning recipe")


def run_finetuning(
    folders: Sequence[Path],
    targets: Path,
    output: Path,
    weights: str | Path | None,
    *,
    steps: int | None = None,
    overrides: Sequence[str] = (),
    assets: Assets = NO_ASSETS,
    search: SearchOptions,
    options: RunOptions,
    progress: Progress = SILENT,
) -> tuple[dict[str, Any], RunOutcome | None] | None:
    """The `finetune` command. Returns its JSON and the outcome, in the main process only.

    A dry run stops after it has written the neighbours, and has no outcome.
    """
    checkpoint = open_checkpoint(weights, assets, progress, require_code=False)
    changes = [f"stages.0.steps={steps}"] if steps else []
    changes += [*overrides, *locations(assets.encoder_weights, assets.depth_model)]
    if saved := options.run_to_resume(output):
        recipe = resumed_recipe(saved.state.recipe, None, changes, assets.code)
    else:
        recipe = finetuning_recipe(checkpoint, changes, assets.code)
    images = select_role("input", list_images(targets), progress)
    inputs, files = [*folders, targets, find_checkpoint(weights)], neighbour_files(len(images))
    finder = _Finder(folders, images, recipe, search)
    summary: dict[str, Any] = {"before": None, "after": None}

    if options.dry_run:
        plans = []
        if options.memory:
            model = build_model(recipe, recipe.model.meta_encoder(), checkpoint)
            world_size, refiner = options.devices * options.nodes, bool(checkpoint.config.refiner)
            plans = plan_for_gpu_size(recipe, model, options.memory, world_size, refiner, progress)
        with lock_run_folder(
            output, "finetune", inputs, options.resume, options.overwrite, progress
        ) as folder:
            finder.find(choose_device(options.device), progress)
            if not saved:  # A dry run leaves a saved run as it is.
                begin_run(folder, resuming=False, extra_files=files)
                finder.retrieval.write(folder)
                folder.finish()
        if plans:
            summary |= summarise_stages(recipe, plans, len(finder.retrieval.pool))
        return {"output": str(output), **finder.retrieval.counts, **summary}, None

    with setup_run(
        output,
        recipe,
        finder.load_data,
        checkpoint,
        saved,
        options,
        progress,
        command="finetune",
        inputs=inputs,
        extra_files=files,
    ) as run:
        if run.folder:
            finder.retrieval.write(run.folder.output)
        run.group.barrier()
        before, outcome = run.starting_scores(), run.train()
    if not run.group.is_main:
        return None
    summary["before"] = before or None
    if before and outcome.finished:
        summary["after"] = {key: outcome.last.get(key) for key in before}
    return {"output": str(output), **finder.retrieval.counts, **summary}, outcome


@dataclass
class _Finder:
    """Retrieves pairs for the targets, and keeps the result in `retrieval`."""

    folders: Sequence[Path]
    targets: Sequence[ImageFile]
    recipe: Recipe
    search: SearchOptions
    retrieval: Retrieval = field(init=False)

    def find(self, device: torch.device, progress: Progress) -> tuple[list[Split], bool]:
        """Returns each folder's split, and whether any folder is synthetic."""
        # Split first, so that retrieval never sees a validation scene.
        splits, synthetic = split_pairs(self.folders, self.recipe.data.validation_share, progress)
        pool = _merge_sets(self.folders, [pairs for pairs, _ in splits])
        model = self.recipe.model
        dino = model.encoder if model.uses_encoder else EncoderConfig(name=pretrained.DINOV2_SMALL)
        self.retrieval = retrieve(self.targets, pool, dino, self.search, device, progress)
        return splits, synthetic

    def load_data(self, device: torch.device, progress: Progress) -> TrainingData:
        """Two training sources: the retrieved pairs, and the rest of the pool."""
        recipe, names = self.recipe, names_of(self.folders)
        splits, synthetic = self.find(device, progress)
        held_out = {name: pairs for name, (_, pairs) in zip(names, splits, strict=True) if pairs}
        if recipe.data.validation_share and not held_out:
            raise one_scene(self.folders)
        pool, retrieved = self.retrieval.pool, self.retrieval.retrieved
        is_retrieved = set(retrieved)
        parts = [retrieved, [pair for pair in pool if pair not in is_retrieved]]
        training = [pair_source(part, recipe, device, progress) for part in parts if part]
        check_weights(recipe, len(training))
        provenance = data_provenance(len(names), synthetic=synthetic, stated=recipe.data.extra)
        return TrainingData(
            training,
            {
                name: pair_source(pairs, recipe, device, progress)
                for name, pairs in held_out.items()
            },
            names,
            provenance.model_copy(update={"used_test_inputs": True}),
            recipe.data.weights or (RETRIEVED_FRACTION, 1 - RETRIEVED_FRACTION)[: len(training)],
            " ".join(map(pairs_hash, [*parts, *held_out.values()])),
            origins_of(pool),
            [pair for pairs in held_out.values() for pair in pairs],
        )


def _merge_sets(folders: Sequence[Path], sets: Sequence[list[Pair]]) -> list[Pair]:
    """Join the data sets. Names and scenes get the folder as a prefix, since they may repeat."""
    if len(folders) == 1:
        return sets[0]
    return [
        replace(pair, name=f"{folder.as_posix()}/{pair.name}", scene=f"{folder}/{pair.scene}")
        for folder, pairs in zip(folders, sets, strict=True)
        for pair in pairs
    ]
