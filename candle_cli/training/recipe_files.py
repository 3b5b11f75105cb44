"""Reading recipes from TOML, with `extends` and `--set`."""

import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from candle_cli.errors import CandleError
from candle_cli.runtime.schema import check_format, read_text
from candle_cli.training.recipe import Recipe

FOLDER = Path(__file__).parent.parent / "recipes"


def bundled_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(FOLDER.glob("*.toml"))}


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    document = read_recipe(name)
    for override in overrides:
        apply_override(document, override)
    return Recipe.parse(document, f"recipe {name}")


def read_recipe(name: str | Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    beside = children[-1].parent if children else Path()
    path = bundled_recipes().get(str(name), beside / name)
    if not path.is_file():
        raise CandleError(f"no recipe {name}; name a TOML file, or {', '.join(bundled_recipes())}")
    if path.resolve() in children:
        raise CandleError(f"the recipe {path} extends itself")
    text = read_text(path)
    try:
        document = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise CandleError(f"{path} is not valid TOML: {error}{_hint(text)}") from error
    check_format(
        document.get("format_version"), Recipe.model_fields["format_version"].default, path
    )
    _check_paths(document, path)
    parent = document.pop("extends", None)
    base = read_recipe(str(parent), (*children, path.resolve())) if parent else {}
    return _merge(base, {"name": path.stem, **document})


def _hint(text: str) -> str:
    if set(text) & set("“”‘’"):
        return ". It holds curly quotes; use straight ones"
    if "\xa0" in text:
        return ". It holds non-breaking spaces; use plain ones"
    return ". Write a Windows path in 'single quotes'" if "\\" in text else ""


def _check_paths(value: object, path: Path) -> None:
    """TOML reads the backslashes of "C:\\temp\\new" as a tab and a line break."""
    if isinstance(value, dict):
        for item in value.values():
            _check_paths(item, path)
    elif isinstance(value, str) and set(value) & set("\b\t\n\f\r"):
        raise CandleError(
            f"{path}: {value!r} holds an escape; write a Windows path in 'single quotes'"
        )


def _merge(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key, unless their kind changes. Lists are replaced whole."""
    if "kind" in changes and changes["kind"] != base.get("kind", "candle"):
        return changes
    return base | {
        key: _merge(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }


def apply_override(document: dict[str, Any], override: str) -> None:
    """`a.b=value`. A stage is picked by its name, its number from 0, or `*` for all."""
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise CandleError(f"--set takes KEY=VALUE, such as stages.*.batch=8, not {override}")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # Names and paths need no quotes.
    _assign(document, key.split("."), value, key)


def _assign(node: Any, path: list[str], value: Any, key: str) -> None:
    step, *rest = path
    places: Sequence[Any]
    if isinstance(node, list):
        names = [item.get("name") if isinstance(item, dict) else None for item in node]
        places = [n for n, name in enumerate(names) if step in ("*", str(n), name)]
        if not places:
            choices = ", ".join(name or str(n) for n, name in enumerate(names))
            raise CandleError(f"--set {key}: there is no {step}; choose from *, {choices}")
    elif isinstance(node, dict):
        places = [step]
        if rest and node.get(step) is None:
            node[step] = {}
        if step == "epochs":  # Steps would otherwise win over what was just asked for.
            node.pop("steps", None)
    else:
        raise CandleError(f"--set {key}: {step} lies below a plain value")
    for place in places:
        if rest:
            _assign(node[place], rest, value, key)
        else:
            node[place] = value
