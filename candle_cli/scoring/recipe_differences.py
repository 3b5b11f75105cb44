"""How the recipes of the checkpoints in a comparison differ."""

from collections.abc import Mapping, Sequence
from typing import Any

from candle_cli.doubts import refuse
from candle_cli.errors import name_some
from candle_cli.runtime.settings import differences
from candle_cli.scoring.sources import Source

_VARY_BETWEEN_SEEDS = ("name", "seed", "trained.steps")
_LEAVE_THE_WEIGHTS = ("log_every", "validate_every", "data.token_cache")


def _by_label(sources: Sequence[Source]) -> dict[str, dict[str, Any]]:
    """The recipes that are known, by label and then by location."""
    found: dict[str, dict[str, Any]] = {}
    for source in sources:
        if source.recipe:
            found.setdefault(source.given.label, {})[source.given.location] = source.recipe
    return found


def check_seeds(sources: Sequence[Source]) -> None:
    """Sources with one name are averaged as seeds, so they must share their recipe."""
    for label, seeds in _by_label(sources).items():
        harmless = (*_VARY_BETWEEN_SEEDS, *_LEAVE_THE_WEIGHTS)
        if keys := [key for key in recipe_differences(seeds) if key not in harmless]:
            refuse(
                "other-recipes",
                f"the runs named {label} would count as seeds, but their recipes differ in "
                f"{name_some(keys)}; give each recipe a name of its own",
            )


def compare_recipes(sources: Sequence[Source]) -> dict[str, dict[str, Any]]:
    """The recipe keys that differ between labels."""
    recipes = {label: list(seeds.values()) for label, seeds in _by_label(sources).items()}
    found = recipe_differences({label: seeds[0] for label, seeds in recipes.items()})
    hidden = _VARY_BETWEEN_SEEDS if any(seeds[1:] for seeds in recipes.values()) else ()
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
    if len(tables) < len(values):  # A part is shown by its kind beside one that is only a name.
        found |= differences(
            dict(values) | {n: t.get("kind", "yes") for n, t in tables.items()}, key
        )
    missing = dict.fromkeys(tables) if key.endswith(("loss", "args")) else {}
    for child in dict.fromkeys(child for table in tables.values() for child in table):
        present = {name: table[child] for name, table in tables.items() if child in table}
        found |= recipe_differences(missing | present, f"{key}.{child}".lstrip("."))
    return found
