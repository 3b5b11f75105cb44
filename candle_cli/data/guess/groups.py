"""Guessing the split and the scene of each pair."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from candle_cli.data.guess.evidence import SAMPLES, show_different_views
from candle_cli.data.guess.names import (
    Folders,
    ParsedFolders,
    ParsedName,
    is_distinguishing,
    scene_of,
    split_of,
)
from candle_cli.data.guess.vocabulary import SPLITS
from candle_cli.data.manifest import SYNTHETIC_MARKER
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

MAX_UNCHECKED_SHARE = 0.05
"""A prefix with a smaller share of the pairs is a scene without a look at the images. It cannot
upset the split, and it keeps together what belongs together, such as the crops of one photo.
"""


def guess_splits(places: Sequence[ParsedFolders]) -> list[str | None]:
    """The split of each file's folders: "train", "val", "test", or None if it is unknown.

    An unrecognised folder next to named splits is unknown, like `extra/` next to `train/`. But if
    it is the only one that could be the training split, like `mine/` next to `test/`, it is that.
    Everything else is training data.
    """
    distinct = set(places)
    known: dict[Folders, set[str]] = defaultdict(set)
    for place in distinct:
        depths = [depth for depth, folder in enumerate(place.folders) if folder in SPLITS]
        if place.split:
            known[place.folders[: depths[0]] if depths else place.outer[:-1]].add(place.split)

    def level(place: ParsedFolders) -> Folders | None:
        above = (place.folders[:depth] for depth in range(len(place.folders), -1, -1))
        return next((folders for folders in above if folders in known), None)

    others: dict[Folders, set[Folders]] = defaultdict(set)
    for place in distinct:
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

    settled = {place: settle(place) for place in distinct}
    return [settled[place] for place in places]


def guess_scenes(
    images: Sequence[ParsedName], gts: Sequence[ParsedName], files: Sequence[Path]
) -> list[str]:
    """Each pair's scene: its ground truth's folder if there are several, else its name's start.

    `files` are the ground truth files. Identical files are one scene, whatever their names.
    """
    by_name = [
        "/".join((*gt.place.outer, _scene_name(image, gt)))
        for image, gt in zip(images, gts, strict=True)
    ]
    # A word that every name starts with is not a scene's name.
    words = {scene.rpartition("/")[2] for scene in by_name}
    if len(words) == 1 and not words.pop().isdigit():
        by_name = [f"{scene}/{file.stem}" for scene, file in zip(by_name, files, strict=True)]
    contents = content_keys(files)
    by_folder = _by_folder(by_name, gts)
    by_name = _split_categories(by_name, images, files, contents)
    named = [folder or name for folder, name in zip(by_folder, by_name, strict=True)]
    scenes = merge_scenes(named, contents)
    # Folders that all hold the same ground truth are not scenes, but perhaps kinds of light.
    return scenes if len(set(scenes)) > 1 else merge_scenes(by_name, contents)


def _scene_name(image: ParsedName, gt: ParsedName) -> str:
    """The start of the image's name. But `hall/1.png`, paired with `hall.png`, is `hall`."""
    prefix = scene_of(image.stem)
    is_named_alike = gt.core in (prefix, image.core, "") or scene_of(gt.stem) == prefix
    return prefix if is_named_alike else gt.core


def _split_categories(
    scenes: Sequence[str],
    images: Sequence[ParsedName],
    files: Sequence[Path],
    contents: Sequence[str],
) -> list[str]:
    """Where a prefix such as `indoor` has unrelated ground truths, add the name's next word."""
    scenes = list(scenes)
    pending: dict[str, list[int]] = defaultdict(list)
    for index, scene in enumerate(scenes):
        pending[scene].append(index)
    while pending:
        scene, members = pending.popitem()
        if len(members) <= MAX_UNCHECKED_SHARE * len(scenes):
            continue
        if not _is_category(list({contents[n]: files[n] for n in members}.values())):
            continue
        prefix = scene.rpartition("/")[2]
        next_word = re.compile(rf"{re.escape(prefix)}([-_]+[^-_]+)")
        for index in members:
            if match := next_word.match(images[index].key):
                scenes[index] = scene + match[1]
                pending[scenes[index]].append(index)
    return scenes


def _is_category(gts: Sequence[Path]) -> bool:
    """Whether these are the ground truths of many scenes. `synth`'s crops of a photo are not."""
    is_synthetic = any((folder / SYNTHETIC_MARKER).is_file() for folder in gts[0].parents[:3])
    return len(gts) >= SAMPLES and not is_synthetic and show_different_views(gts)


def _by_folder(by_name: Sequence[str], gts: Sequence[ParsedName]) -> list[str | None]:
    """Each pair's scene if its ground truth's folder is one, and otherwise None."""
    folders = [_scene_folders(gt.place) for gt in gts]
    names_in: dict[Folders, set[str]] = defaultdict(set)
    folders_of: dict[str, set[Folders]] = defaultdict(set)
    for scene, folder in zip(by_name, folders, strict=True):
        names_in[folder].add(scene)
        folders_of[scene].add(folder)
    if len(names_in) < 2:
        return [None] * len(by_name)

    def settle(scene: str, folder: Folders, gt: ParsedName) -> str | None:
        count = len(names_in[folder])
        is_collection = not folder or (
            len(names_in) <= MAX_COLLECTIONS and count > MAX_VIEWS_OF_A_SCENE
        )
        if is_collection:
            return None
        if count == len(folders_of[scene]) == 1:
            return scene
        return "/".join((*gt.place.outer, *gt.place.inner))

    return list(map(settle, by_name, folders, gts))


@lru_cache(4096)
def _scene_folders(place: ParsedFolders) -> Folders:
    """The folders that may name a scene. Only those below the split folder can."""
    outer = place.outer
    start = max(
        (depth for depth, folder in enumerate(outer, 1) if split_of(folder, loosely=True)),
        default=0,
    )
    below = tuple(filter(is_distinguishing, outer[start:] + place.inner))
    return outer[:start] + below if below else ()
