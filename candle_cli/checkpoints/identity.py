"""What tells whether two checkpoints, or their results, are seeds of one variant."""

from typing import Any

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.checkpoints.local_files import without_paths
from candle_cli.models.parts import ModelPart, with_own_parts, without_filled_in
from candle_cli.storage.hashing import json_hash


def training_run(checkpoint: Checkpoint) -> str:
    """A hash that the best and the last weights of a run share. It is empty without a recipe."""
    run = checkpoint.training.model_dump(include={"recipe", "data", "started_from"})
    return json_hash(run) if run["recipe"] else ""


def recipe_as_trained(checkpoint: Checkpoint) -> dict[str, Any]:
    """The recipe, with the model as it was saved, and the training data and step count."""
    config, training = checkpoint.config, checkpoint.training
    # Of what candle fills in, only a changed file is worth showing.
    shortened = with_own_parts(config, _with_short_hashes)
    model = without_filled_in(without_paths(shortened.document()), keep=["files"])
    unused = {"encoder": not config.uses_encoder, "depth": not config.used_depth}
    return training.recipe | {
        "model": {key: None if unused.get(key) else value for key, value in model.items()},
        "trained": {"data": list(training.data), "steps": training.steps},
    }


def _with_short_hashes(part: ModelPart) -> ModelPart:
    return part.model_copy(update={"files": {name: each[:8] for name, each in part.files.items()}})
