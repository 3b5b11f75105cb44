"""The settings in which the candidates' recipes differ."""

from collections.abc import Iterator, Mapping
from typing import Any

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.checkpoints.local_files import without_paths


def describe_training(checkpoint: Checkpoint) -> dict[str, Any]:
    """The recipe, with the model as it was saved, and how far training had come."""
    training = checkpoint.training
    return training.recipe | {
        "model": without_paths(checkpoint.config.document()),
        "trained": {"data": list(training.data), "steps": training.steps},
    }


def differences(recipes: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each key that differs, as `--set` spells it, with its value in each recipe that has it."""
    return dict(_walk("", recipes))


def _walk(key: str, values: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    if key == "stages":
        values = {
            who: {stage["name"]: stage for stage in stages}
            for who, stages in values.items()
            if stages
        }
        yield from _leaf(key, {who: list(stages) for who, stages in values.items()})
    tables = {who: value for who, value in values.items() if isinstance(value, Mapping)}
    if len(tables) < len(values):
        yield from _leaf(key, {who: "yes" if who in tables else v for who, v in values.items()})
    for name in dict.fromkeys(name for table in tables.values() for name in table):
        # Another architecture's sizes are no difference, but a loss term that one lacks is.
        absent = dict.fromkeys(tables) if key.endswith(("loss", "args")) else {}
        below = absent | {who: table[name] for who, table in tables.items() if name in table}
        yield from _walk(f"{key}.{name}".lstrip("."), below)


def _leaf(key: str, values: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    listed = list(values.values())
    if any(value != listed[0] for value in listed):
        yield key, values
