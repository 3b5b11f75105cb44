"""A migration: the rules by which releases up to 0.2.0 guessed pairs and scenes.

Their unfinished runs did not store their pairs, so resuming one must guess them as its release did.
That happens once, and the run then stores them. This file is frozen. A new rule needs no entry.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

from candle_cli.data import dataset
from candle_cli.data.guess import groups, layout, partners
from candle_cli.data.guess.names import scene_of
from candle_cli.storage.files import find_files


@contextmanager
def earlier_rules() -> Iterator[None]:
    """While the block runs, turn off the five rules that came later."""
    with (
        patch.object(dataset, "find_files", partial(find_files, each_once=True)),
        patch.object(partners, "_better_reading", lambda names, gts, by_name, _: by_name),
        patch.object(layout, "_without_false_partners", lambda root, matches: matches),
        patch.object(groups, "_split_categories", lambda scenes, *_: scenes),
        patch.object(groups, "_scene_name", lambda image, gt: scene_of(image.stem)),
    ):
        yield
