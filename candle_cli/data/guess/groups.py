"""Guessing the split and the scene of each pair."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from candle_cli.data.guess.names import (
    Folders,
    ParsedFolders,
    ParsedName,
    is_distinguishing,
    scene_of,
    split_of,
)
from candle_cli.data.guess.vocabulary import SPLITS
from candle_cli.data.pairs import content_keys, merge_scenes

MAX_UNKNOWN_SPLITS = 3
"""With more unrecognised sibling folders than this, they are scenes and not splits. Even `train/`
is then a scene's name.
"""

MAX_COLLECTIONS = 3
MAX_VIEWS_OF_A_SCENE = 50
"""If there are at most `MAX_COLLECTIONS` folders, one with more scene names than this is a
collection of scenes and not a single scene.
"""


def guess_splits(places: Sequence[ParsedFolders]) -> list[str | None]:
    """The split of each file's folders: "train", "val", "test", or None if it is unknown.

    An unrecognised folder next to named splits is unknown, like `extra/` next to `train/`. But if
    it is the only one that could be the training split, like `mine/` next to `test/`, it is that.
    Everything else is training data.
    """
    known: dict[Folders, set[str]] = defaultdict(set)
    for place in set(places):
        depths = [depth for depth, folder in enumerate(place.folders) if folder in SPLITS]
        if place.split:
            known[place.folders[: depths[0]] if depths else place.outer[:-1]].add(place.split)

    def level(place: ParsedFolders) -> Folders | None:
        above = (place.folders[:depth] for depth in range(len(place.folders), -1, -1))
        return next((folders for folders in above if folders in known), None)

    others: dict[Folders, set[Folders]] = defaultdict(set)
    for place in set(places):
        if not place.split and (parent := level(place)) is not None:
            others[parent].add(place.folders[: len(parent) + 1])

    def settle(place: ParsedFolders) -> str | None:
        if place.split or (parent := level(place)) is None:
            return place.split or "train"
        count = len(others[parent])
        if "train" in known[parent]:
            return "train" if known[parent] == {"train"} and count > MAX_UNKNOWN_SPLITS else None
        is_beside = len(place.folders) > len(parent)
        return "train" if count == 1 or count > MAX_UNKNOWN_SPLITS or not is_beside else None

    settled = {place: settle(place) for place in set(places)}
    return [settled[place] for place in places]


def guess_scenes(
    images: Sequence[ParsedName], gts: Sequence[ParsedName], files: Sequence[Path]
) -> list[str]:
    """Each pair's scene: its ground truth's folder if there are several, else its name's start.

    `files` are the ground truth files. Identical files are one scene, whatever their names.
    """
    by_name = [
        "/".join((*gt.place.outer, scene_of(image.path.stem)))
        for image, gt in zip(images, gts, strict=True)
    ]
    # A word that every name starts with is not a scene's name.
    words = {scene.rpartition("/")[2] for scene in by_name}
    if len(words) == 1 and not words.pop().isdigit():
        by_name = [f"{scene}/{file.stem}" for scene, file in zip(by_name, files, strict=True)]
    contents = content_keys(files)
    by_folder = merge_scenes(_by_folder(by_name, gts), contents)
    # Folders that all hold the same ground truth are not scenes, but perhaps kinds of light.
    return by_folder if len(set(by_folder)) > 1 else merge_scenes(by_name, contents)


def _by_folder(by_name: Sequence[str], gts: Sequence[ParsedName]) -> list[str]:
    """Replace each scene name with its folder's path, where the folder is a scene."""
    folders = [_scene_folders(gt) for gt in gts]
    names_in: dict[Folders, set[str]] = defaultdict(set)
    folders_of: dict[str, set[Folders]] = defaultdict(set)
    for scene, folder in zip(by_name, folders, strict=True):
        names_in[folder].add(scene)
        folders_of[scene].add(folder)
    if len(names_in) < 2:
        return list(by_name)

    def settle(scene: str, folder: Folders, gt: ParsedName) -> str:
        count = len(names_in[folder])
        is_collection = not folder or (
            len(names_in) <= MAX_COLLECTIONS and count > MAX_VIEWS_OF_A_SCENE
        )
        if is_collection or count == len(folders_of[scene]) == 1:
            return scene
        return "/".join((*gt.place.outer, *gt.place.inner))

    return list(map(settle, by_name, folders, gts))


def _scene_folders(gt: ParsedName) -> Folders:
    """The folders that may name a scene. Only those below the split folder can."""
    outer = gt.place.outer
    start = max(
        (depth for depth, folder in enumerate(outer, 1) if split_of(folder, loosely=True)),
        default=0,
    )
    below = tuple(filter(is_distinguishing, outer[start:] + gt.place.inner))
    return outer[:start] + below if below else ()
