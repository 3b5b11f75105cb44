"""How the recipes of the checkpoints in a comparison differ."""

from collections.abc import Sequence
from typing import Any

from candle_cli.doubts import refuse
from candle_cli.errors import name_some
from candle_cli.scoring.sources import Source
from candle_cli.training.differences import recipe_differences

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
