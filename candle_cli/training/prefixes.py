"""Naming parameters by a prefix, for `--fresh` and `freeze`.

A prefix is the start of a parameter's name, in whole words, such as `guidance` or `decoder.0.sffb`.
`*` stands for any one word. `backbone.` may be left out, unless `backbone` or `refiner` comes next.
"""

import re
from collections.abc import Collection, Iterable, Sequence

from candle_cli.errors import CandleError, name_some

_MOST_SUGGESTIONS = 6
_NETWORKS = ("backbone", "refiner")


def is_under(name: str, prefix: str) -> bool:
    """Whether the name of a `Model`'s tensor or module starts with the prefix."""
    words = prefix.strip(".").split(".")
    pattern = r"\.".join("[^.]+" if word == "*" else re.escape(word) for word in words)
    optional = "" if words[0] in _NETWORKS else r"(backbone\.)?"
    return bool(re.match(optional + pattern + r"(\.|$)", name))


def is_under_any(name: str, prefixes: Iterable[str]) -> bool:
    return any(is_under(name, prefix) for prefix in prefixes)


def check_prefixes(prefixes: Sequence[str], names: Collection[str], setting: str) -> None:
    """Refuse a prefix that matches none of `names`, and list the words that could stand there."""
    for prefix in prefixes:
        if any(is_under(name, prefix) for name in names):
            continue
        outer = prefix.strip(".").split(".")[:-1]
        while outer and not any(is_under(name, ".".join(outer)) for name in names):
            outer.pop()
        choices = _choices(".".join(outer), names)
        raise CandleError(
            f"{setting} names {prefix}, but no parameter starts so; choose from "
            f"{name_some(choices, 20)}"
        )


def suggest_prefixes(wrong: Collection[str], fitting: Collection[str]) -> list[str]:
    """The shortest prefixes that cover the `wrong` names, and none of the `fitting` ones."""
    taken = {start for name in fitting for start in _starts(name)}
    found = [next(start for start in _starts(name) if start not in taken) for name in wrong]
    patterns = {start: re.sub(r"(?<=\.)\d+\b", "*", start) for start in found}
    general = {p for p in set(patterns.values()) if not any(is_under(n, p) for n in fitting)}
    prefixes = sorted({p if p in general else start for start, p in patterns.items()})
    is_short = len(prefixes) <= _MOST_SUGGESTIONS
    return prefixes if is_short else sorted({_starts(name)[0] for name in wrong})


def _starts(name: str) -> list[str]:
    """`backbone.a.b` gives `a` and `a.b`. `backbone.refiner.b` keeps its first word."""
    first, *rest = name.split(".")
    if first == "backbone":
        first = f"backbone.{rest.pop(0)}" if rest[0] in _NETWORKS else rest.pop(0)
    return [".".join([first, *rest[:count]]) for count in range(len(rest) + 1)]


def _choices(outer: str, names: Collection[str]) -> list[str]:
    """The prefixes that are one word longer than `outer`."""
    if outer in ("", "backbone"):
        return list(dict.fromkeys(_starts(name)[0] for name in names))
    depth = outer.count(".") + 1
    inside = (name for name in names if is_under(name, outer))
    spelled = (name if outer.startswith(_NETWORKS) else _starts(name)[-1] for name in inside)
    return list(dict.fromkeys(".".join(name.split(".")[: depth + 1]) for name in spelled))
