"""Changing a recipe while it is a plain document: other spellings, `extends` and `--set`."""

import copy
import re
import tomllib
from collections.abc import Callable, Sequence
from typing import Any

from candle_cli.errors import CandleError
from candle_cli.runtime.user_code import is_reference

Document = dict[str, Any]

SPELLINGS = {
    "lr": "rate",
    "final_lr": "final_rate",
    "refiner_lr": "refiner_rate",
    "optimizer": "optimiser",
    "color": "colour",
    "colored": "coloured",
    "colorful": "colourful",
    "normalize": "normalise",
}
# Setting one of these would otherwise be overruled by an inherited value of the other.
_OVERRULED_BY = {"epochs": "steps", "accumulate": "micro_batch"}


def respelled(value: Any) -> Any:
    """With each key in its stored spelling. A network's `args` are the user's own words."""
    if isinstance(value, list | tuple):
        return [respelled(item) for item in value]
    if not isinstance(value, dict):
        return value
    for other, stored in SPELLINGS.items():
        if other in value and stored in value:
            raise CandleError(f"{other} and {stored} are one setting; keep one of them")
    return {
        SPELLINGS.get(key, key): item if key == "args" else respelled(item)
        for key, item in value.items()
    }


def merge(base: Document, changes: Document) -> Document:
    """Tables merge key by key, unless their kind changes. Lists are replaced whole."""
    if "kind" in changes and changes["kind"] != base.get("kind", "candle"):
        return changes
    return base | {
        key: merge(base[key], value)
        if isinstance(value, dict) and isinstance(base.get(key), dict)
        else value
        for key, value in changes.items()
    }


def apply_overrides(document: Document, overrides: Sequence[str]) -> None:
    """Each is `a.b=value`. A stage is picked by its name, its number from 0, or `*` for all."""
    for path, value in map(parse_override, overrides):
        _assign(document, path, value, ".".join(path))


def with_overridden_kind(document: Document, overrides: Sequence[str]) -> Document:
    """A copy without the network's settings, if an override names another kind of network."""
    for path, value in map(parse_override, overrides):
        if path == ["model", "network", "kind"]:
            document = merge(document, {"model": {"network": {"kind": value}}})
    return copy.deepcopy(document)


def parse_override(override: str) -> tuple[list[str], Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not key or not equals:
        raise CandleError(f"--set takes KEY=VALUE, such as stages.*.batch=8, not {override}")
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        value = text  # Names and paths need no quotes.
    # The name of a user's loss term has dots of its own.
    if term := re.fullmatch(r"((?:stages\.[^.]+\.)?loss)\.(.+:.+)", key):
        return [*term[1].split("."), term[2].strip("\"'")], value
    path = key.split(".")
    return path, value if "args" in path else respelled(value)


def _assign(node: Any, path: list[str], value: Any, key: str, respell: bool = True) -> None:
    step, *rest = path
    places: Sequence[Any]
    if isinstance(node, list):
        names = [item.get("name") if isinstance(item, dict) else None for item in node]
        places = [n for n, name in enumerate(names) if step in ("*", str(n), name)]
        if not places:
            choices = ", ".join(name or str(n) for n, name in enumerate(names))
            raise CandleError(f"--set {key}: there is no {step}; choose from *, {choices}")
    elif isinstance(node, dict):
        step = SPELLINGS.get(step, step) if respell else step
        places = [step]
        if rest and (node.get(step) is None or node[step] is False):
            node[step] = {}
        if respell and step in _OVERRULED_BY:
            node.pop(_OVERRULED_BY[step], None)
    else:
        raise CandleError(f"--set {key}: {step} lies below a plain value")
    for place in places:
        if rest:
            _assign(node[place], rest, value, key, respell and step != "args")
        else:
            node[place] = value


def with_references(value: Any, change: Callable[[str], str], key: str = "") -> Any:
    """A copy in which `change` has been applied to each name of the user's code."""
    if isinstance(value, list | tuple):
        return [with_references(item, change, key) for item in value]
    if isinstance(value, dict) and key != "args":
        return {
            change(name) if key == "loss" and is_reference(name) else name: with_references(
                item, change, name
            )
            for name, item in value.items()
        }
    is_code = key in ("kind", "metrics", "best_metric") and is_reference(str(value))
    return change(value) if is_code else value


def references_of(document: Document) -> list[str]:
    found: list[str] = []

    def collect(reference: str) -> str:
        found.append(reference)
        return reference

    with_references(document, collect)
    return found
