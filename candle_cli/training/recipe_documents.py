"""Reading a recipe as a plain document: a built-in name, a TOML file, or a run's `recipe.json`."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from candle_cli.errors import CandleError
from candle_cli.runtime.settings import check_format, read_text
from candle_cli.runtime.user_code import is_file_source, split_reference
from candle_cli.training.recipe_keys import Document, merge, respelled, with_references

FOLDER = Path(__file__).parent.parent / "recipes"
FORMAT_VERSION = 1

RecipeLike = str | Path | Mapping[str, Any]


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}


def describe(recipe: RecipeLike | None) -> str:
    return f"recipe {recipe}" if isinstance(recipe, str | Path) else "the recipe"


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
    check_format(document.get("format_version"), FORMAT_VERSION, path)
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
