"""What tells whether two checkpoints, or their results, are seeds of one variant."""

from typing import Any

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.checkpoints.local_files import without_paths
from candle_cli.storage.hashing import json_hash


def training_run(checkpoint: Checkpoint) -> str:
    """A hash that the best and the last weights of a run share. It is empty without a recipe."""
    run = checkpoint.training.model_dump(include={"recipe", "data", "started_from"})
    return json_hash(run) if run["recipe"] else ""


def recipe_as_trained(checkpoint: Checkpoint) -> dict[str, Any]:
    """The recipe, with the model as it was saved, and the training data and step count."""
    config, training = checkpoint.config, checkpoint.training
    model = without_paths(config.document())
    # candle fills in these keys for a user's network. Only a changed file is worth showing.
    model["network"] = {
        key: {file: digest[:8] for file, digest in value.items()} if key == "files" else value
        for key, value in model["network"].items()
        if key not in ("main_file", "size_multiple")
    }
    unused = {"encoder": not config.uses_encoder, "depth": not config.used_depth}
    return training.recipe | {
        "model": {key: None if unused.get(key) else value for key, value in model.items()},
        "trained": {"data": list(training.data), "steps": training.steps},
    }
