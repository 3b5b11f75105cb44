"""Settings, spelled as the flags of `candle infer`."""

from collections.abc import Mapping
from typing import Any


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """A setting that is None is left out, and a list repeats its flag."""
    words = []
    for key, value in settings.items():
        if key == "working_size" and value:
            value = "x".join(map(str, value))
        for each in value if isinstance(value, list) else [value]:
            if each is not None:
                words += [f"--{key.replace('_', '-')}", str(each)]
    return words
