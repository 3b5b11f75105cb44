"""Retrieval finetuning: a short, gentle run on the pairs that look like the test inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.data.matching import choose
from candle_cli.data.origins import fingerprint
from candle_cli.data.pairs import Pair
from candle_cli.data.pictures import folder_pictures
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.retrieval.search import Found, SearchOptions, search
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training.continuation import continuation
from candle_cli.training.launch import Run, RunOptions, Saved, opening_run
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_files import build_recipe
from candle_cli.training.sources import PairSource
from candle_cli.training.trainer import Outcome
from candle_cli.training.training_data import (
    Split,
    TrainingData,
    check_weights,
    data_provenance,
    names_of,
    one_scene,
    origins_of,
    pair_source,
    split_pairs,
)

RETRIEVED_SHARE = 0.8
"""The other samples come from the rest of the pool, so that the model forgets less."""
STEPS = 200


@dataclass(frozen=True)
class Finetuned:
    found: Found
    before: dict[str, float] | None = None
    outcome: Outcome | None = None


def finetuning_recipe(
    checkpoint: Checkpoint, overrides: Sequence[str] = (), code: Sequence[str] = ()
) -> Recipe:
    """The model's own training settings, for one short stage."""
    recipe = continuation(checkpoint, "finetune")
    recipe["stages"][0] |= {"epochs": None, "steps": STEPS}
    recipe["data"]["extra"] = checkpoint.training.recipe.get("data", {}).get("extra")
    return build_recipe(recipe, {}, overrides, code, "the finetuning recipe")


def finetune(
    folders: Sequence[Path],
    targets: Path,
    output: Path,
    checkpoint: Checkpoint,
    recipe: Recipe,
    searching: SearchOptions,
    options: RunOptions,
    *,
    dry_run: bool = False,
    progress: Progress = SILENT,
    also_read: Sequence[Path] = (),
    saved: Saved | None = None,
) -> Finetuned | None:
    """Returns the result in the main process, and None in the others."""
    inputs = [*folders, targets, *also_read]
    with opening_run("finetune", inputs, output, recipe, options, progress, saved) as run:
        with run.cluster.main_first():
            # The split comes first, so that retrieval never sees a held-out scene.
            share = recipe.data.validation_share
            splits, synthetic = split_pairs(folders, share, run.progress)
            if share and not dry_run and not any(held_out for _, held_out in splits):
                raise one_scene(folders)
            model = recipe.model
            found = search(
                choose("input", folder_pictures(targets), run.progress),
                _merge(folders, [pairs for pairs, _ in splits]),
                model.encoder
                if model.uses_encoder
                else EncoderConfig(name=pretrained.DINOV2_SMALL),
                searching,
                run.cluster.device,
                run.progress,
            )
            data = None if dry_run else _data(folders, splits, synthetic, found, recipe, run)
        trainer = data and run.trainer(data, recipe, checkpoint)
        if trainer or not run.saved:  # A dry run leaves a saved run as it is.
            run.begin(found.file_names)
            if run.folder:
                found.write(run.folder)
                if dry_run:
                    run.folder.finish()
        result = Finetuned(found)
        if trainer:
            result = Finetuned(found, trainer.starting_scores(), trainer.run(run.folder))
    return result if run.cluster.is_main else None


def _data(
    folders: Sequence[Path],
    splits: Sequence[Split],
    synthetic: bool,
    found: Found,
    recipe: Recipe,
    run: Run,
) -> TrainingData:
    def source(pairs: Sequence[Pair]) -> PairSource:
        return pair_source(pairs, recipe, run.cluster.device, run.progress)

    retrieved, names = set(found.retrieved), names_of(folders)
    parts = [found.retrieved, [pair for pair in found.pool if pair not in retrieved]]
    training = [source(part) for part in parts if part]
    check_weights(recipe, len(training))
    held_out = {name: pairs for name, (_, pairs) in zip(names, splits, strict=True) if pairs}
    provenance = data_provenance(len(folders), synthetic=synthetic, stated=recipe.data.extra)
    return TrainingData(
        training,
        {name: source(pairs) for name, pairs in held_out.items()},
        names,
        provenance.model_copy(update={"used_test_inputs": True}),
        recipe.data.weights or (RETRIEVED_SHARE, 1 - RETRIEVED_SHARE)[: len(training)],
        " ".join(map(fingerprint, [*parts, *held_out.values()])),
        origins_of(found.pool),
    )


def _merge(folders: Sequence[Path], sets: Sequence[list[Pair]]) -> list[Pair]:
    """Names and scene numbers repeat between data sets."""
    if len(folders) == 1:
        return sets[0]
    return [
        replace(pair, name=f"{folder.as_posix()}/{pair.name}", scene=f"{folder}/{pair.scene}")
        for folder, pairs in zip(folders, sets, strict=True)
        for pair in pairs
    ]
