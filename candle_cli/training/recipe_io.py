"""Reading a recipe: from a name or a file, through `extends` and `--set`, to a checked `Recipe`.

Until it is checked, a recipe is a *document*: the plain nested dict that TOML or JSON gives.
"""

import copy
import json
import re
import tomllib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.settings import Settings, check_format, read_text
from candle_cli.runtime.user_code import (
    is_file_source,
    locate,
    references_in,
    split_reference,
    with_references,
)
from candle_cli.training.part_tables import PARTS, as_tables, passed_on, with_spread_args
from candle_cli.training.recipe import FORMAT_VERSION, Recipe

Document = dict[str, Any]
RecipeLike = str | Path | Mapping[str, Any]
"""The name of a built-in recipe, a TOML file, a run's `recipe.json`, or a dict of settings."""

_BUILT_IN_FOLDER = Path(__file__).parent.parent / "recipes"
_STORED_SPELLINGS = {
    "lr": "rate",
    "final_lr": "final_rate",
    "refiner_lr": "refiner_rate",
    "optimizer": "optimiser",
    "color": "colour",
    "colored": "coloured",
    "colorful": "colourful",
    "normalize": "normalise",
}
# `steps` takes priority over `epochs`, so `--set ...epochs=N` must remove an inherited `steps`.
_OVERRULED_BY = {"epochs": "steps", "accumulate": "micro_batch"}


def load_recipe(recipe: RecipeLike, overrides: Sequence[str] = ()) -> Recipe:
    """Read and check a recipe. `overrides` holds the KEY=VALUE of each `--set`."""
    return build_recipe({}, read_recipe(recipe), overrides, source=recipe_label(recipe))


def build_recipe(
    stored: Document,
    written: Document,
    overrides: Sequence[str] = (),
    code: Sequence[str] = (),
    source: str = "the recipe",
) -> Recipe:
    """Merge three layers of settings and check the result. Later layers take priority.

    `stored` comes from a checkpoint or a saved run, and `written` and `overrides` from the user.
    The user's settings may import any code that they name. Stored settings may only import from
    `code`, so that a downloaded checkpoint cannot run code by itself.
    """
    below, above = (
        _with_overridden_kinds(as_tables(d), overrides, code) for d in (stored, written)
    )
    document = with_overrides(merge_documents(below, above), overrides)

    only_stored = set(references_in(stored)) - set(references_in(written))
    named_by_user = (
        reference
        for reference in references_in(document)
        if reference not in only_stored or any(reference in typed for typed in overrides)
    )
    trusted = [*code, *(split_reference(reference)[0] for reference in named_by_user)]
    # `with_code` finds the model's parts, since it also knows the hashes of their files.
    table = {"model": document.pop("model", {})}
    document = with_references(document, lambda reference: locate(reference, trusted))
    # A user's class says whether it needs depth or normals, and the stages' checks depend on it.
    model = _ModelTable.parse(table, source).model
    return Recipe.parse(document | {"model": model.with_code(trusted)}, source)


class _ModelTable(Settings):
    model: ModelConfig


def names_own_network(recipe: RecipeLike | None, overrides: Sequence[str]) -> bool:
    """Whether the recipe, or a `--set`, chooses a network of the user's."""
    document = {} if recipe is None else read_recipe(recipe)
    network = with_overrides(document, overrides, only=["model"]).get("model", {}).get("network")
    return bool(references_in({"network": network}))


def recipe_label(recipe: RecipeLike | None) -> str:
    """What error messages call the recipe."""
    return f"recipe {recipe}" if isinstance(recipe, str | Path) else "the recipe"


# Names and files


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_BUILT_IN_FOLDER.glob("*.toml"))}


def find_built_in(recipe: RecipeLike | None) -> Path | None:
    """The file of the built-in recipe with this name, if there is one."""
    return bundled_recipes().get("color" if recipe == "colour" else str(recipe))


def read_recipe(
    recipe: RecipeLike, *, built_in: bool = True, extended_by: tuple[Path, ...] = ()
) -> Document:
    """The recipe's document, merged with those that it `extends`.

    With `built_in=False`, built-in recipes count as empty, which leaves what the user wrote.
    """
    if isinstance(recipe, Mapping):
        document = _in_stored_spelling(dict(recipe))
    elif find_built_in(recipe) and not built_in:
        return {}
    else:
        folder = extended_by[-1].parent if extended_by else Path()
        path = find_built_in(recipe) or folder / recipe
        if not path.is_file():
            names = ", ".join(bundled_recipes())
            raise CandleError(f"there is no recipe {recipe}; name a TOML file, or one of {names}")
        if path.resolve() in extended_by:
            raise CandleError(f"the recipe {path} extends itself")
        document = {"name": path.stem, **_read_recipe_file(path)}
        extended_by = (*extended_by, path.resolve())
    parent = document.pop("extends", None)
    base = read_recipe(str(parent), built_in=built_in, extended_by=extended_by) if parent else {}
    return merge_documents(base, as_tables(document))


def _read_recipe_file(path: Path) -> Document:
    text, is_json = read_text(path), path.suffix.lower() == ".json"
    try:
        document = json.loads(text) if is_json else tomllib.loads(text)
    except ValueError as error:
        language = "JSON" if is_json else "TOML"
        raise CandleError(f"{path} is not valid {language}: {error}{_syntax_hint(text)}") from error
    if not isinstance(document, dict):
        raise CandleError(f"{path} is not a recipe: it must hold keys with values")
    check_format(document.get("format_version"), FORMAT_VERSION, path)
    _refuse_escapes(document, path)

    def beside_recipe(reference: str) -> str:
        source, name = split_reference(reference)
        is_beside = is_file_source(source) and (path.parent / source).is_file()
        return f"{path.parent / source}:{name}" if is_beside else reference

    return with_references(as_tables(_in_stored_spelling(document)), beside_recipe)


def _syntax_hint(text: str) -> str:
    if set(text) & set("“”‘’"):
        return ". The file has curly quotes; use straight ones"
    if "\xa0" in text:
        return ". The file has non-breaking spaces; use plain ones"
    return ". Write a Windows path in 'single quotes'" if "\\" in text else ""


def _refuse_escapes(value: object, path: Path) -> None:
    """TOML reads the backslashes of "C:\\temp\\new" as a tab and a line break."""
    if isinstance(value, dict):
        for item in (*value, *value.values()):
            _refuse_escapes(item, path)
    elif isinstance(value, str) and set(value) & set("\b\t\n\f\r"):
        raise CandleError(
            f"{path}: {value!r} has a backslash escape; write a Windows path in 'single quotes'"
        )


def _in_stored_spelling(value: Any) -> Any:
    """A copy with `lr` spelled `rate`, and so on. The `args` of a user's network stay as typed."""
    if isinstance(value, list | tuple):
        return [_in_stored_spelling(item) for item in value]
    if not isinstance(value, dict):
        return value
    for other, stored in _STORED_SPELLINGS.items():
        if other in value and stored in value:
            raise CandleError(f"{other} and {stored} are one setting; keep one of them")
    return {
        _STORED_SPELLINGS.get(key, key): item if key == "args" else _in_stored_spelling(item)
        for key, item in value.items()
    }


def merge_documents(base: Document, changes: Document, key: str = "") -> Document:
    """Tables are merged key by key. Lists, and parts of another `kind`, are replaced whole."""
    if "kind" in changes and changes["kind"] != base.get("kind", PARTS.get(key)):
        return with_spread_args(changes, key)
    merged = base | {
        name: merge_documents(old if isinstance(old := base.get(name), dict) else {}, value, name)
        if isinstance(value, dict)
        else value
        for name, value in changes.items()
    }
    return with_spread_args(merged, key)


# --set KEY=VALUE


def with_overrides(
    document: Document, overrides: Sequence[str], only: Sequence[str] | None = None
) -> Document:
    """A copy with each override applied, or `only` those that start with one of these keys."""
    document = copy.deepcopy(as_tables(document))
    for path, value in map(_parse_override, overrides):
        if only is None or path[0] in only:
            _assign(document, path, value, ".".join(path))
            document = merge_documents({}, as_tables(document))
    return document


def _parse_override(override: str) -> tuple[list[str], Any]:
    """`a.b=1` gives the path `["a", "b"]` and the value 1."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise CandleError(f"--set takes KEY=VALUE, such as stages.*.batch=8, not {override}")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # Names and paths need no quotes.
    # In `loss.mine.py:edges`, the last dot is part of the loss term's name.
    if term := re.fullmatch(r"((?:stages\.[^.]+\.)?loss)\.(.+:\w+[\"']?)(\.[\w.]+)?", key):
        path = [*term[1].split("."), term[2].strip("\"'"), *(term[3] or "").split(".")[1:]]
    else:
        path = key.split(".")
    if "args" in path:
        return path, value
    if path[-1] in PARTS and isinstance(value, str):
        path.append("kind")
    elif path[-2:-1] == ["loss"] and not isinstance(value, dict):
        path.append("weight")
    return path, _in_stored_spelling(value)


def _with_overridden_kinds(
    document: Document, overrides: Sequence[str], code: Sequence[str]
) -> Document:
    """If an override names another kind of part, the old one's settings go, or are passed on."""
    for (*place, last), kind in map(_parse_override, overrides):
        if last == "kind" and place and place[-1] in PARTS and "args" not in place:
            old: Any = document
            for key in place:
                old = old.get(key) if isinstance(old, dict) else None
            change = {"kind": kind} | passed_on(old, place[-1], str(kind), code)
            for key in reversed(place):
                change = {key: change}
            document = merge_documents(document, change)
    return document


def _assign(node: Any, path: list[str], value: Any, key: str, in_args: bool = False) -> None:
    """Set the value at `path`. A stage is picked by its name, its index from 0, or `*` for all."""
    part, *rest = path
    places: Sequence[Any]
    if isinstance(node, list):
        names = [item.get("name") if isinstance(item, dict) else None for item in node]
        places = [index for index, name in enumerate(names) if part in ("*", str(index), name)]
        if not places:
            choices = ", ".join(name or str(index) for index, name in enumerate(names))
            raise CandleError(f"--set {key}: there is no {part}; choose from *, {choices}")
    elif isinstance(node, dict):
        part = part if in_args else _STORED_SPELLINGS.get(part, part)
        places = [part]
        if rest and (node.get(part) is None or node[part] is False):
            node[part] = {}
        if not in_args and part in _OVERRULED_BY:
            node.pop(_OVERRULED_BY[part], None)
    else:
        raise CandleError(f"--set {key}: the setting before {part} is not a table")
    for place in places:
        if rest:
            _assign(node[place], rest, value, key, in_args or part == "args")
        else:
            node[place] = value
