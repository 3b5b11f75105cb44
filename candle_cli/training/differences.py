"""The settings in which several recipes differ."""

import json
from collections.abc import Mapping
from typing import Any

from candle_cli.runtime.settings import differences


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


def setting_text(value: Any) -> str:
    """A setting's value, for a cell of a table."""
    if value is None or isinstance(value, str):
        return value or "-"
    return ",".join(map(setting_text, value)) if isinstance(value, list) else json.dumps(value)
