"""Naming parameters by a prefix, for `--fresh` and `freeze`.

A prefix is the start of a parameter's name, in whole words, such as `guidance` or `decoder.0.sffb`.
`backbone.` may be left out, and `*` stands for any one word.
"""

import re
from collections.abc import Collection, Iterable, Sequence

from candle_cli.errors import CandleError, name_some

_MOST_SUGGESTIONS = 6


def is_under(name: str, prefix: str) -> bool:
    """Whether the name of a `Model`'s tensor or module starts with the prefix."""
    words = ("[^.]+" if word == "*" else re.escape(word) for word in prefix.strip(".").split("."))
    return bool(re.match(r"(backbone\.)?" + r"\.".join(words) + r"(\.|$)", name))


def is_under_any(name: str, prefixes: Iterable[str]) -> bool:
    return any(is_under(name, prefix) for prefix in prefixes)


def check_prefixes(prefixes: Sequence[str], names: Collection[str], setting: str) -> None:
    """Refuse a prefix that matches none of `names`, and list the words that could stand there."""
    for prefix in prefixes:
        if any(is_under(name, prefix) for name in names):
            continue
        outer = prefix.strip(".").removeprefix("backbone.").split(".")[:-1]
        while outer and not any(is_under(name, ".".join(outer)) for name in names):
            outer.pop()
        inside = (name for name in names if not outer or is_under(name, ".".join(outer)))
        choices = dict.fromkeys(_starts(name)[: len(outer) + 1][-1] for name in inside)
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
    return prefixes if is_short else sorted({prefix.partition(".")[0] for prefix in prefixes})


def _starts(name: str) -> list[str]:
    """`backbone.a.b` gives `a` and `a.b`."""
    words = name.removeprefix("backbone.").split(".")
    return [".".join(words[:count]) for count in range(1, len(words) + 1)]
