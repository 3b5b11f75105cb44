"""Finding a mistyped recipe key at once. The full check needs torch, which takes seconds to load.

`recipes/keys.txt` lists every key of any table. A test keeps it equal to the recipe's classes.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from candle_cli.errors import CandleError, name_some
from candle_cli.runtime.settings import unknown_key
from candle_cli.runtime.user_code import is_reference
from candle_cli.training.recipe_documents import describe, read_recipe
from candle_cli.training.recipe_keys import SPELLINGS, parse_override

_KEYS = Path(__file__).parent.parent / "recipes/keys.txt"


def known_keys() -> set[str]:
    return set(_KEYS.read_text(encoding="utf-8").split())


def check_keys(recipe: str | None, overrides: Sequence[str]) -> None:
    known = known_keys()
    paths = list(_paths(read_recipe(recipe, built_in=False) if recipe else {}))
    for path, value in map(parse_override, overrides):
        paths += [*(path[:length] for length in range(1, len(path) + 1)), *_paths(value, path)]
    typos = [
        unknown_key(".".join(path), path[-1], known)
        for path in paths
        if _is_key(path) and SPELLINGS.get(path[-1], path[-1]) not in known
    ]
    if typos:
        raise CandleError(f"{describe(recipe)}: {name_some(dict.fromkeys(typos), 3)}")


def _paths(value: Any, above: Sequence[str] = ()) -> Iterator[list[str]]:
    items = value if isinstance(value, dict) else {}
    for key, item in enumerate(value) if isinstance(value, list) else items.items():
        yield [*above, str(key)]
        yield from _paths(item, [*above, str(key)])


def _is_key(path: Sequence[str]) -> bool:
    """Not a place in a list, a stage's name, or a word of the user's own."""
    picks_an_item = path[-1] == "*" or path[-1].isdigit() or list(path[:-1]) == ["stages"]
    return not (picks_an_item or "args" in path or is_reference(path[-1]))
