"""`candle info`: describing a model, a folder, or this installation."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from candle_cli.analysis.analyze import DEFAULT_ENCODERS
from candle_cli.analysis.folders import describe_data, describe_runs, find_runs
from candle_cli.checkpoints.assets import Assets, bundled_models, is_model_name
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.checkpoints.summary import summarise
from candle_cli.encoders import pretrained
from candle_cli.errors import CandleError
from candle_cli.imaging.sizes import Size
from candle_cli.metrics.perceptual import find_metric_weights
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.devices import available_devices
from candle_cli.runtime.progress import Progress
from candle_cli.storage.records import Lineage, Provenance
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_io import bundled_recipes, load_recipe
from candle_cli.version import __version__


def is_recipe(name: str) -> bool:
    return name in bundled_recipes() or name.lower().endswith((".toml", ".json"))


def open_model(
    name: str, overrides: Sequence[str], code: Sequence[str], progress: Progress
) -> tuple[ModelConfig, Recipe | Checkpoint]:
    """The model of a recipe or a checkpoint, and that recipe or checkpoint."""
    if is_recipe(name):
        recipe = load_recipe(name, overrides)
        return recipe.model, recipe
    if not is_model_name(name) and not Path(name).exists():
        known = ", ".join([*bundled_models(), *bundled_recipes()])
        raise CandleError(f"{name} is not a file, or one of {known}")
    checkpoint = open_checkpoint(name, Assets(code=tuple(code)), progress)
    return checkpoint.config, checkpoint


def describe(
    name: str, overrides: Sequence[str], code: Sequence[str], size: Size, progress: Progress
) -> dict[str, Any]:
    """A recipe, a checkpoint, a folder of runs or a data set. A finished run is its checkpoint."""
    if overrides and not is_recipe(name):
        raise CandleError(f"--set changes recipes, and {name} is not one")
    folder = Path(name)
    if folder.is_dir() and not (is_model_name(name) or is_recipe(name)):
        if not (runs := find_runs(folder)):
            return describe_data(folder, progress)
        listed = describe_runs(runs)
        if runs != [folder] or listed["runs"][0]["state"] in ("unfinished", "damaged"):
            return listed
    config, opened = open_model(name, overrides, code, progress)
    found = {"name": name, "model": config.document(), "recipe": None, "training": None}
    if isinstance(opened, Recipe):
        return found | summarise(config, size=size) | {"recipe": opened.document(), "allowed": []}
    # The lists of hashes are long, and mean nothing to a reader.
    hashes = Lineage.model_fields.keys() - Provenance.model_fields.keys()
    training = opened.training.with_overridden().model_dump(mode="json", exclude=hashes)
    about = {"training": training, "allowed": training["allowed"]}
    return found | summarise(config, opened.weights, size) | about


def describe_installation() -> dict[str, Any]:
    folder = os.environ.get("CANDLE_METRIC_WEIGHTS")
    weights: dict[str, Path | None] = {
        **bundled_models(),
        **{name: pretrained.local_weights(name) for name in DEFAULT_ENCODERS},
        **{
            name: find_metric_weights(name, Path(folder) if folder else None)
            for name in ("alexnet", "inception")
        },
    }
    return {
        "version": __version__,
        "torch": torch.__version__,
        "devices": available_devices(),
        "recipes": list(bundled_recipes()),
        "weights": {name: str(path) if path else None for name, path in weights.items()},
    }
