"""Which split a pair belongs to, when its folders name none."""

from collections import defaultdict
from collections.abc import Sequence

from candle_cli.data.names import Folders, Place
from candle_cli.data.vocabulary import SPLITS

MOST_UNKNOWN = 3
"""More folders than this beside a lone `train` are scenes, and one of them shows a train."""


def settle_splits(places: Sequence[Place]) -> list[str | None]:
    """Each place's split. None is a split of unknown role: a folder that lies beside known splits,
    unless it is the only one that could be the training split. All else is for training.
    """
    known: dict[Folders, set[str]] = defaultdict(set)
    for place in set(places):
        depths = [depth for depth, folder in enumerate(place.folders) if folder in SPLITS]
        if place.split:
            known[place.folders[: depths[0]] if depths else place.outer[:-1]].add(place.split)

    def level(place: Place) -> Folders | None:
        above = (place.folders[:depth] for depth in range(len(place.folders), -1, -1))
        return next((folders for folders in above if folders in known), None)

    others: dict[Folders, set[Folders]] = defaultdict(set)
    for place in set(places):
        if not place.split and (parent := level(place)) is not None:
            others[parent].add(place.folders[: len(parent) + 1])

    def settle(place: Place) -> str | None:
        if place.split or (parent := level(place)) is None:
            return place.split or "train"
        count = len(others[parent])
        if "train" in known[parent]:
            return "train" if known[parent] == {"train"} and count > MOST_UNKNOWN else None
        is_beside = len(place.folders) > len(parent)
        return "train" if count == 1 or count > MOST_UNKNOWN or not is_beside else None

    settled = {place: settle(place) for place in set(places)}
    return [settled[place] for place in places]
