"""From a recipe's documents and overrides to checked settings."""

from collections.abc import Sequence

from candle_cli.models.config import ModelConfig
from candle_cli.runtime.settings import Settings
from candle_cli.runtime.user_code import locate, split_reference
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_documents import RecipeLike, describe, read_recipe
from candle_cli.training.recipe_keys import (
    Document,
    apply_overrides,
    merge,
    references_of,
    with_overridden_kind,
    with_references,
)


def load_recipe(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Recipe:
    return build_recipe({}, read_recipe(recipe), overrides, source=describe(recipe))


def build_recipe(
    stored: Document,
    own: Document,
    overrides: Sequence[str] = (),
    code: Sequence[str] = (),
    source: str = "the recipe",
) -> Recipe:
    """Settings from a checkpoint or a saved run, under the user's own and their overrides.

    The user's settings may import what they name. The stored ones may only import from `code`.
    """
    document = merge(*(with_overridden_kind(each, overrides) for each in (stored, own)))
    apply_overrides(document, overrides)
    inherited = set(references_of(stored)) - set(references_of(own))
    named = (
        reference
        for reference in references_of(document)
        if reference not in inherited or any(reference in typed for typed in overrides)
    )
    trusted = [*code, *(split_reference(reference)[0] for reference in named)]
    document = with_references(document, lambda reference: locate(reference, trusted))
    # The network's class says what it needs, which the checks of the stages depend on.
    model = _ModelTable.parse({"model": document.get("model", {})}, source).model
    return Recipe.parse(document | {"model": model.with_code(trusted)}, source)


class _ModelTable(Settings):
    model: ModelConfig
