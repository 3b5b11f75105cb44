"""Recipes that inherit their settings, from a checkpoint or from the run that is being resumed."""

import json
from collections.abc import Sequence
from pathlib import Path

from candle_cli.checkpoints.assets import Assets, find_checkpoint
from candle_cli.checkpoints.checkpoint import (
    Checkpoint,
    is_checkpoint,
    open_checkpoint,
    with_origin,
)
from candle_cli.checkpoints.foreign import ForeignFile
from candle_cli.checkpoints.own_code import advising_saved_code
from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.progress import Progress
from candle_cli.storage.records import TrainingRecord
from candle_cli.training.prefixes import is_under_any
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_io import (
    Document,
    RecipeLike,
    build_recipe,
    find_built_in,
    names_own_network,
    read_recipe,
    recipe_label,
    with_overrides,
)

FINETUNING_EPOCHS = 20
FINETUNING_LR_FRACTION = 0.25
"""The finetuning learning rate, as a fraction of the lowest one among the checkpoint's stages.

Parameters that start anew need more, so then it is that fraction of the highest one.
"""
_STAGE_OF_FOREIGN_WEIGHTS = {"rate": 4e-5, "batch": 4}


def continuation(checkpoint: Checkpoint, name: str, overrides: Sequence[str] = ()) -> Document:
    """A recipe that finetunes the checkpoint: its own settings, in one stage at a lower lr.

    `overrides` are not applied. They show whether the model gains a refiner or fresh parameters.
    """
    config, trained = checkpoint.config, checkpoint.training.recipe
    planned = with_overrides({"model": config.document()}, overrides, only=("model", "fresh"))
    has_refiner = planned["model"]["refiner"] not in (None, False)
    is_partly_new = planned.get("fresh") or (has_refiner and not config.refiner)
    stages = trained.get("stages", [_STAGE_OF_FOREIGN_WEIGHTS])
    # Skip stages with a refiner_lr: their backbone lr is so low that it would learn nothing.
    rates = [stage["rate"] for stage in stages if not stage.get("refiner_rate")]
    stage = {
        "name": name,
        "crop": min(config.tile, *(config.resize_to or (256,))),
        "epochs": FINETUNING_EPOCHS,
        "batch": min(stages[-1]["batch"], 8),
        "rate": FINETUNING_LR_FRACTION
        * (max if is_partly_new else min)(rates or [stages[-1]["rate"]]),
        "warmup_steps": 5,
        "trains": "both" if has_refiner else "backbone",
    }
    kept = ("loss", "optimiser", "ema", "metrics", "best_metric")
    document = {key: trained[key] for key in kept if key in trained}
    if loss := stages[-1].get("loss"):
        document["loss"] = loss
    data = trained.get("data", {})
    kept_of_data = ("validation_share", "augment", "jitter", "context", "crops_per_image")
    document["data"] = {key: data[key] for key in kept_of_data if key in data}
    return document | {"name": name, "model": config.document(), "stages": [stage]}


def asset_overrides(assets: Assets) -> list[str]:
    """`--encoder-weights` and `--depth-model`, written as `--set` overrides."""
    places = {"model.encoder.file": assets.encoder_weights, "model.depth.model": assets.depth_model}
    return [
        f"{key}={json.dumps(str(place), ensure_ascii=False)}"
        for key, place in places.items()
        if place
    ]


def open_start(
    recipe: RecipeLike | None,
    init: str | Path | None,
    overrides: Sequence[str],
    assets: Assets,
    progress: Progress,
) -> tuple[Recipe, Checkpoint | None]:
    """The recipe of a new run, and the weights of `--init`."""
    if not init:
        return starting_recipe(recipe, None, overrides, assets.code), None
    path = find_checkpoint(init)
    if not names_own_network(recipe, overrides) or is_checkpoint(path):
        # The recipe may name the user's code too, so the code is checked with the recipe.
        checkpoint = open_checkpoint(path, assets, progress, require_code=False)
        with advising_saved_code(path.parent):
            return starting_recipe(recipe, checkpoint, overrides, assets.code), checkpoint

    # Someone else's state dict, for the class that the recipe names.
    record = with_origin(TrainingRecord(imported_from=path.name), path)
    blank = Checkpoint(ModelConfig(working_size="native"), {}, record)
    settings = starting_recipe(recipe, blank, overrides, assets.code)
    config = settings.model.model_copy(update={"refiner": None})
    model = config.build(config.meta_encoder())
    ForeignFile(path, progress).load_into(
        model.backbone,
        "Check model.network.args, or start the parameters that differ anew with --fresh PREFIX",
        lambda key: is_under_any(f"backbone.{key}", settings.fresh),
    )
    return settings, Checkpoint(config, model.state_dict(), record, path=path)


def starting_recipe(
    recipe: RecipeLike | None,
    init: Checkpoint | None,
    overrides: Sequence[str],
    code: Sequence[str],
) -> Recipe:
    """The recipe of a new run. If it has no `model` table, the model is that of `init`.

    The weights keep the kind of tokens that they were trained with, unless the user names another.
    """
    if recipe is None:
        if init is None:
            raise CandleError(
                "name a recipe (--recipe color), or a model to continue on your pairs (--init)"
            )
        stored = continuation(init, "continue", overrides)
        if stored["data"].get("validation_share") == 0:  # Each run must ask to go unvalidated.
            del stored["data"]["validation_share"]
        return build_recipe(stored, {}, overrides, code)
    written = read_recipe(recipe)
    stored = {}
    if init:
        is_chosen = "tokens" in _encoder_of(read_recipe(recipe, built_in=False))
        tokens = "unit" if is_chosen else _encoder_of(written).pop("tokens", "unit")
        tokens = init.config.encoder.tokens if init.config.uses_encoder else tokens
        has_no_model = written.get("model", {}) in ({}, {"encoder": {}})
        stored["model"] = (
            init.config.document() if has_no_model else {"encoder": {"tokens": tokens}}
        )
    return build_recipe(stored, written, overrides, code, recipe_label(recipe))


def _encoder_of(document: Document) -> Document:
    model = document.get("model")
    encoder = model.get("encoder") if isinstance(model, dict) else None
    return encoder if isinstance(encoder, dict) else {}


def resumed_recipe(
    run: Path,
    stored: Document,
    recipe: RecipeLike | None,
    overrides: Sequence[str],
    code: Sequence[str],
) -> Recipe:
    """The recipe of a resumed run: the stored one, with the user's own settings on top.

    Built-in recipes are not read again, because a newer candle may have changed them. The user's
    settings are, so that the run can refuse to resume if they have changed.
    """
    built_in = find_built_in(recipe)
    is_renamed = any(override.partition("=")[0].strip() == "name" for override in overrides)
    if built_in and built_in.stem != stored["name"] and not is_renamed:
        raise CandleError(
            f"cannot resume with the recipe {recipe}, because the run began with {stored['name']}; "
            "leave out --recipe to resume it"
        )
    written = {} if recipe is None else read_recipe(recipe, built_in=False)
    with advising_saved_code(run):
        return build_recipe(stored, written, overrides, code, recipe_label(recipe))
