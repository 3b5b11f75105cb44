"""Which pairs show the same scene."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from candle_cli.data.names import Folders, Name, is_distinguishing, scene_of, split_of
from candle_cli.data.pairs import connected, file_fingerprint
from candle_cli.errors import CandleError

FEW_FOLDERS = 3
MOST_VIEWS = 50
"""One of a few folders, with more scene names than this, is a collection and not a scene."""


def find_scenes(images: Sequence[Name], gts: Sequence[Name], files: Sequence[Path]) -> list[str]:
    """Each pair's scene: its truth's folder if there are several, else the start of its name.

    `files` are the truths' files. Copies of one truth are one scene, whatever their names.
    """
    by_name = [
        "/".join((*gt.place.outer, scene_of(image.path.stem)))
        for image, gt in zip(images, gts, strict=True)
    ]
    # A word that every name starts with is no scene.
    words = {scene.rpartition("/")[2] for scene in by_name}
    if len(words) == 1 and not words.pop().isdigit():
        by_name = [f"{scene}/{file.stem}" for scene, file in zip(by_name, files, strict=True)]
    contents = contents_of(files)
    by_folder = merge_scenes(_by_folder(by_name, gts), contents)
    # Folders that all hold the same truths are kinds of light, or some such thing.
    return by_folder if len(set(by_folder)) > 1 else merge_scenes(by_name, contents)


def contents_of(files: Sequence[Path]) -> list[str]:
    """Equal for copies. A file that cannot be read equals no other, and fails where it is used."""
    contents = {file: str(file) for file in files}
    for file in contents:
        with suppress(CandleError):
            contents[file] = file_fingerprint(file)
    return [contents[file] for file in files]


def merge_scenes(scenes: Sequence[str], contents: Sequence[str]) -> list[str]:
    """Join the scenes that share a content, under the first one's name."""
    first = connected((scene, (content,)) for scene, content in zip(scenes, contents, strict=True))
    return [str(first[scene]) for scene in scenes]


def _by_folder(by_name: Sequence[str], gts: Sequence[Name]) -> list[str]:
    folders = [_scene_folders(gt) for gt in gts]
    names_in: dict[Folders, set[str]] = defaultdict(set)
    folders_of: dict[str, set[Folders]] = defaultdict(set)
    for scene, folder in zip(by_name, folders, strict=True):
        names_in[folder].add(scene)
        folders_of[scene].add(folder)
    if len(names_in) < 2:
        return list(by_name)

    def settle(scene: str, folder: Folders, gt: Name) -> str:
        count = len(names_in[folder])
        is_collection = not folder or (len(names_in) <= FEW_FOLDERS and count > MOST_VIEWS)
        if is_collection or count == len(folders_of[scene]) == 1:
            return scene
        return "/".join((*gt.place.outer, *gt.place.inner))

    return list(map(settle, by_name, folders, gts))


def _scene_folders(gt: Name) -> Folders:
    """The folders below the split. Those above it hold whole data sets."""
    outer = gt.place.outer
    start = max(
        (depth for depth, folder in enumerate(outer, 1) if split_of(folder, loosely=True)),
        default=0,
    )
    below = tuple(filter(is_distinguishing, outer[start:] + gt.place.inner))
    return outer[:start] + below if below else ()
