"""Reading a recipe: a built-in name, a TOML file, or a run's `recipe.json`."""

import json
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.schema import Settings, check_format, read_text
from candle_cli.runtime.user_code import is_file_source, locate, split_reference
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_keys import (
    Document,
    apply_overrides,
    merge,
    references_of,
    respelled,
    with_overridden_kind,
    with_references,
)

FOLDER = Path(__file__).parent.parent / "recipes"

RecipeLike = str | Path | Mapping[str, Any]


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}


def load_recipe(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Recipe:
    return build_recipe({}, read_recipe(recipe), overrides, source=describe(recipe))


def describe(recipe: RecipeLike | None) -> str:
    return f"recipe {recipe}" if isinstance(recipe, str | Path) else "the recipe"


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


def read_recipe(
    recipe: RecipeLike, *, built_in: bool = True, children: tuple[Path, ...] = ()
) -> Document:
    """The recipe with all that it extends. Without `built_in`, what the user wrote alone."""
    if isinstance(recipe, Mapping):
        document = respelled(dict(recipe))
    elif str(recipe) in bundled_recipes() and not built_in:
        return {}
    else:
        beside = children[-1].parent if children else Path()
        path = bundled_recipes().get(str(recipe), beside / recipe)
        if not path.is_file():
            names = ", ".join(bundled_recipes())
            raise CandleError(f"no recipe {recipe}; name a TOML file, or {names}")
        if path.resolve() in children:
            raise CandleError(f"the recipe {path} extends itself")
        document, children = {"name": path.stem, **_read_file(path)}, (*children, path.resolve())
    parent = document.pop("extends", None)
    base = read_recipe(str(parent), built_in=built_in, children=children) if parent else {}
    return merge(base, document)


def _read_file(path: Path) -> Document:
    text, is_json = read_text(path), path.suffix.lower() == ".json"
    try:
        document = json.loads(text) if is_json else tomllib.loads(text)
    except ValueError as error:
        language = "JSON" if is_json else "TOML"
        raise CandleError(f"{path} is not valid {language}: {error}{_hint(text)}") from error
    if not isinstance(document, dict):
        raise CandleError(f"{path} is not a recipe: it holds no settings by name")
    check_format(
        document.get("format_version"), Recipe.model_fields["format_version"].default, path
    )
    _check_paths(document, path)

    def beside_recipe(reference: str) -> str:
        source, name = split_reference(reference)
        is_beside = is_file_source(source) and (path.parent / source).is_file()
        return f"{path.parent / source}:{name}" if is_beside else reference

    return with_references(respelled(document), beside_recipe)


def _hint(text: str) -> str:
    if set(text) & set("“”‘’"):
        return ". It holds curly quotes; use straight ones"
    if "\xa0" in text:
        return ". It holds non-breaking spaces; use plain ones"
    return ". Write a Windows path in 'single quotes'" if "\\" in text else ""


def _check_paths(value: object, path: Path) -> None:
    """TOML reads the backslashes of "C:\\temp\\new" as a tab and a line break."""
    if isinstance(value, dict):
        for item in (*value, *value.values()):
            _check_paths(item, path)
    elif isinstance(value, str) and set(value) & set("\b\t\n\f\r"):
        raise CandleError(
            f"{path}: {value!r} holds an escape; write a Windows path in 'single quotes'"
        )
