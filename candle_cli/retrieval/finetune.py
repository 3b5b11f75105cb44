"""Retrieval finetuning: a short, gentle run on the pairs that look like the test inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.store import Checkpoint
from candle_cli.data.matching import only
from candle_cli.data.pairs import Pair
from candle_cli.data.pictures import folder_pictures
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.errors import CandleError, name_some
from candle_cli.retrieval.search import Found, SearchOptions, search
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training.launch import RunOptions, check_run_folder, set_up
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_files import apply_override
from candle_cli.training.trainer import Outcome
from candle_cli.training.training_data import (
    TrainingData,
    data_provenance,
    pair_source,
    split_pairs,
)

RETRIEVED_SHARE = 0.8
"""The other samples come from the rest of the pool, so that the model forgets less."""
STEPS = 200
RATE_SHARE = 0.25
"""Of the lowest rate that the model was trained at."""
_USUAL_STAGE = {"rate": 4e-5, "batch": 4}


@dataclass(frozen=True)
class Finetuned:
    found: Found
    before: dict[str, float] | None = None
    outcome: Outcome | None = None


def finetuning_recipe(checkpoint: Checkpoint, overrides: Sequence[str] = ()) -> Recipe:
    """The checkpoint's own loss and optimiser, for one short stage."""
    config, trained = checkpoint.config, checkpoint.training.recipe
    stages = trained.get("stages", [_USUAL_STAGE])
    stage = {
        "name": "finetune",
        "crop": min(config.tile, *config.working_size),
        "steps": STEPS,
        "batch": min(stages[-1]["batch"], 8),
        "rate": RATE_SHARE * min(stage["rate"] for stage in stages),
        "warmup_steps": 5,
        "trains": "both" if config.refiner else "backbone",
    }
    recipe: dict[str, Any] = {"name": "finetune", "model": config.document(), "stages": [stage]}
    recipe |= {key: dict(trained[key]) for key in ("loss", "optimiser") if key in trained}
    for override in overrides:
        apply_override(recipe, override)
    return Recipe.parse(recipe, "the finetuning recipe")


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
) -> Finetuned | None:
    """Returns the result in the leading process, and None in the others."""
    check_run_folder(output, [*folders, targets], options)
    cluster = options.cluster()
    progress = progress if cluster.leads else SILENT
    with cluster.leader_first():
        # The split comes first, so that retrieval never sees a held-out scene.
        splits, synthetic = split_pairs(folders, recipe.data.validation_share, progress)
        pool, held_out = (_merge(folders, side) for side in zip(*splits, strict=True))
        if not held_out and not dry_run:
            raise CandleError(
                f"{name_some(folders)} holds one scene, so none can be held out; add a scene"
            )
        model = recipe.model
        dino = model.encoder if model.uses_encoder else EncoderConfig(name=pretrained.DINOV2_SMALL)
        found = search(
            only("input", folder_pictures(targets)), pool, dino, searching, cluster.device, progress
        )
        if cluster.leads:
            found.write(output)
        retrieved = set(found.retrieved)
        parts = [
            part
            for part in (
                found.retrieved,
                [pair for pair in pool if pair not in retrieved],
                held_out,
            )
            if part
        ]
        sources = (
            []
            if dry_run
            else [pair_source(part, model, cluster.device, progress) for part in parts]
        )
    result = Finetuned(found)
    if sources:
        *training, validation = sources
        provenance = data_provenance(len(folders), synthetic=synthetic, stated=recipe.data.extra)
        data = TrainingData(
            training,
            [validation],
            tuple(folder.resolve().name for folder in folders),
            provenance.model_copy(update={"used_test_inputs": True}),
            (RETRIEVED_SHARE, 1 - RETRIEVED_SHARE)[: len(training)],
        )
        trainer = set_up(data, output, recipe, checkpoint, options, cluster, progress)
        result = Finetuned(found, trainer.starting_scores(), trainer.run())
    cluster.close()
    return result if cluster.leads else None


def _merge(folders: Sequence[Path], sets: Sequence[list[Pair]]) -> list[Pair]:
    """Names and scene numbers repeat between data sets."""
    if len(folders) == 1:
        return sets[0]
    return [
        replace(pair, name=f"{folder.as_posix()}/{pair.name}", scene=f"{folder}/{pair.scene}")
        for folder, pairs in zip(folders, sets, strict=True)
        for pair in pairs
    ]
