"""How the recipes of the checkpoints in a ranking differ."""

from collections.abc import Mapping
from typing import Any

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.checkpoints.local_files import without_paths
from candle_cli.errors import name_some
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.settings import differences
from candle_cli.scoring.named_paths import NamedPath

_VARY_BETWEEN_SEEDS = ("name", "seed", "trained.steps")


def recipe_as_trained(checkpoint: Checkpoint) -> dict[str, Any]:
    """The recipe, with the model as it was saved, and the training data and step count."""
    training, model = checkpoint.training, without_paths(checkpoint.config.document())
    # candle fills in these keys for a user's network. Only a changed file is worth showing.
    network = {
        key: {file: digest[:8] for file, digest in value.items()} if key == "files" else value
        for key, value in model["network"].items()
        if key not in ("main_file", "size_multiple")
    }
    return training.recipe | {
        "model": model | {"network": network},
        "trained": {"data": list(training.data), "steps": training.steps},
    }


def compare_recipes(
    recipes: Mapping[NamedPath, dict[str, Any]], progress: Progress
) -> dict[str, dict[str, Any]]:
    """The recipe keys that differ between names. Seeds whose recipes differ get a notice."""
    by_name: dict[str, dict[str, Any]] = {}
    for entry, recipe in recipes.items():
        by_name.setdefault(entry.name, {})[entry.location] = recipe
    for name, seeds in by_name.items():
        if keys := [key for key in recipe_differences(seeds) if key not in _VARY_BETWEEN_SEEDS]:
            progress.notice(
                f"the runs named {name} count as seeds, but their recipes differ in "
                f"{name_some(keys)}"
            )
    found = recipe_differences(
        {name: next(iter(seeds.values())) for name, seeds in by_name.items()}
    )
    hidden = _VARY_BETWEEN_SEEDS if len(by_name) < len(recipes) else ()
    return {key: values for key, values in found.items() if key not in hidden}


def recipe_differences(values: Mapping[str, Any], key: str = "") -> dict[str, dict[str, Any]]:
    """Each recipe key that differs, as `--set` spells it, with its value in each checkpoint.

    A key is compared only between the recipes that have it, so the sizes of one architecture are
    not listed against another. In `loss` and `args`, a missing key does count as a difference.
    """
    found: dict[str, dict[str, Any]] = {}
    if key == "stages":  # Match stages by name, not by position.
        values = {name: {s["name"]: s for s in stages} for name, stages in values.items() if stages}
        found |= differences({name: list(stages) for name, stages in values.items()}, key)
    tables = {name: value for name, value in values.items() if isinstance(value, Mapping)}
    found |= differences({name: "yes" if name in tables else values[name] for name in values}, key)
    missing = dict.fromkeys(tables) if key.endswith(("loss", "args")) else {}
    for child in dict.fromkeys(child for table in tables.values() for child in table):
        present = {name: table[child] for name, table in tables.items() if child in table}
        found |= recipe_differences(missing | present, f"{key}.{child}".lstrip("."))
    return found
