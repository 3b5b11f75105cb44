"""The parts in a recipe's document, in one form, so that layers of settings can be merged."""

import inspect
from collections.abc import Sequence
from typing import Any

from candle_cli.models.candle.network import CANDLE, CandleConfig
from candle_cli.models.densesr import DenseSR, DenseSRConfig
from candle_cli.models.nafnet import NAFNet, NafNetConfig
from candle_cli.runtime.user_code import import_object, is_reference, locate, split_reference

PARTS = {"network": "candle", "guidance": "dog", "refiner": "nafnet", "augment": "d4"}
"""Each key that names a part, and its default kind. A loss term's key is its kind."""
_BUILT_IN_NETWORKS: dict[str, tuple[type, Any]] = {
    "candle": (CANDLE, CandleConfig),
    "densesr": (DenseSR, DenseSRConfig),
    "nafnet": (NAFNet, NafNetConfig),
}


def as_tables(value: Any, key: str = "") -> Any:
    """A copy, in which a part that is only a name or a loss's weight has become a table."""
    if key in PARTS and isinstance(value, str):
        return {"kind": value}
    if isinstance(value, list | tuple):
        return [as_tables(item) for item in value]
    if not isinstance(value, dict) or key == "args":
        return value
    if key == "loss":
        return {kind: t if isinstance(t, dict) else {"weight": t} for kind, t in value.items()}
    return {name: as_tables(item, name) for name, item in value.items()}


def with_spread_args(table: dict[str, Any], key: str) -> dict[str, Any]:
    """A built-in network keeps its arguments in its own table, and not under `args`."""
    args = table.get("args")
    if str(table.get("kind", PARTS.get(key))) not in _BUILT_IN_NETWORKS or not isinstance(
        args, dict
    ):
        return table
    return {name: value for name, value in table.items() if name != "args"} | as_tables(args)


def passed_on(old: Any, key: str, kind: str, code: Sequence[str]) -> dict[str, Any]:
    """What the user's class `kind` keeps of the part that it replaces: the `args` that it takes.

    Of a built-in network, only a subclass keeps the settings.
    """
    if not (isinstance(old, dict) and is_reference(kind)) or old.get("kind") == kind:
        return {}
    old_kind, args, needs = str(old.get("kind", PARTS[key])), old.get("args"), {}
    if old_kind not in _BUILT_IN_NETWORKS and not (args and is_reference(old_kind)):
        return {}
    factory = import_object(locate(kind, [*code, split_reference(kind)[0]]))
    if old_kind in _BUILT_IN_NETWORKS:
        network, config = _BUILT_IN_NETWORKS[old_kind]
        if not (isinstance(factory, type) and issubclass(factory, network)):
            return {}
        settings = config.parse(old, f"model.{key}")
        args = {name: value for name, value in old.items() if name != "kind"}
        needs = {"dino": settings.dino, "geometry": settings.geometry}
    parameters = inspect.signature(factory).parameters
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    taken = {name: value for name, value in (args or {}).items() if takes_any or name in parameters}
    return {"args": taken} | needs
