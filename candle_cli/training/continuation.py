"""Recipes that take settings from somewhere else: a checkpoint, or the run being resumed."""

import json
from collections.abc import Sequence
from pathlib import Path

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_documents import RecipeLike, bundled_recipes, describe, read_recipe
from candle_cli.training.recipe_files import build_recipe
from candle_cli.training.recipe_keys import Document

EPOCHS = 20
RATE_SHARE = 0.25
"""Of the lowest learning rate that the model was trained at."""
_USUAL_STAGE = {"rate": 4e-5, "batch": 4}


def continuation(checkpoint: Checkpoint, name: str) -> Document:
    """One gentle stage, with the settings that the model was trained with, on pairs as they are."""
    config, trained = checkpoint.config, checkpoint.training.recipe
    stages = trained.get("stages", [_USUAL_STAGE])
    # A stage with a rate for each part all but freezes the backbone.
    rates = [stage["rate"] for stage in stages if not stage.get("refiner_rate")]
    stage = {
        "name": name,
        "crop": min(config.tile, *config.working_size),
        "epochs": EPOCHS,
        "batch": min(stages[-1]["batch"], 8),
        "rate": RATE_SHARE * min(rates or [stages[-1]["rate"]]),
        "warmup_steps": 5,
        "trains": "both" if config.refiner else "backbone",
    }
    kept = ("loss", "optimiser", "precision", "ema", "metrics", "best_metric")
    document = {key: trained[key] for key in kept if key in trained}
    if loss := stages[-1].get("loss"):
        document["loss"] = loss
    data = trained.get("data", {})
    document["data"] = {
        key: data[key] for key in ("validation_share", "augment", "context") if key in data
    }
    return document | {"name": name, "model": config.document(), "stages": [stage]}


def locations(encoder_weights: Path | None, depth_model: str | None) -> list[str]:
    """Where the pretrained parts lie on this machine, as overrides."""
    places = {"model.encoder.file": encoder_weights, "model.depth.model": depth_model}
    return [
        f"{key}={json.dumps(str(place), ensure_ascii=False)}"
        for key, place in places.items()
        if place
    ]


def starting_recipe(
    recipe: RecipeLike | None,
    init: Checkpoint | None,
    overrides: Sequence[str],
    code: Sequence[str],
) -> Recipe:
    """A new run's. A recipe that describes no model trains that of `init`."""
    if recipe is None:
        if init is None:
            raise CandleError(
                "name a recipe (--recipe color), or a model to continue on your pairs (--init)"
            )
        return build_recipe(continuation(init, "continue"), {}, overrides, code)
    own = read_recipe(recipe)
    stored = {"model": init.config.document()} if init and "model" not in own else {}
    return build_recipe(stored, own, overrides, code, describe(recipe))


def resumed_recipe(
    stored: Document, recipe: RecipeLike | None, overrides: Sequence[str], code: Sequence[str]
) -> Recipe:
    """The run's stored recipe takes the place of any built-in one, which may since have changed.

    What the user wrote still counts, so that a change of theirs is noticed.
    """
    is_built_in = str(recipe) in bundled_recipes()
    is_renamed = any(override.partition("=")[0].strip() == "name" for override in overrides)
    if is_built_in and str(recipe) != stored["name"] and not is_renamed:
        raise CandleError(
            f"cannot resume with the recipe {recipe}, because the run began with {stored['name']}; "
            "leave the recipe out to go on with that"
        )
    own = {} if recipe is None else read_recipe(recipe, built_in=False)
    return build_recipe(stored, own, overrides, code, describe(recipe))
