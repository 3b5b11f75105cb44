"""What data sets say through their file and folder names. Images pair by name, never by order."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Generic, NamedTuple, TypeVar

from candle_cli.errors import CandleError, name_some

T = TypeVar("T")

_ROLE_FOLDERS = {
    "input": r"inputs?|in|in_cr|in_sh|origin|lq|(train|test)_a",
    "truth": r"gts?|targets?|truth|ground_?truth|shadow_free|(train|test)_c",
    "mask": r"masks?|(train|test)_b",
    "depth": r"depths?",
    "normal": r"normals?",
}
_ROLE_ENDINGS = {"input": r"(_sh|_cr)?_in|_input", "truth": r"_gt|_target"}
_ENDING = re.compile(f"(?<=.)({'|'.join(_ROLE_ENDINGS.values())}|_depth|_normal)$")
_SPLITS = {"train": r"train(ing|_[abc])?", "val": r"val(id(ation)?)?", "test": r"test(ing|_[abc])?"}
_SCENE = re.compile(r"\d+(?=-\d+$)|[^_]+(?=_)")
_CAMERA_PREFIXES = {"img", "image", "dsc", "dscf", "dji", "pxl", "photo", "frame", "scene", "pair"}


def plain(name: str) -> str:
    """The same for every letter case, and for macOS's way of spelling accents."""
    return unicodedata.normalize("NFC", name).casefold()


def _lookup(patterns: dict[str, str], name: str, prefix: str = "") -> str | None:
    return next((k for k, v in patterns.items() if re.fullmatch(f"{prefix}({v})", name)), None)


class Place(NamedTuple):
    """What the folders above a file say about it."""

    split: str | None
    role: str | None
    outer: tuple[str, ...]
    """The folders above the role's folder."""
    inner: tuple[str, ...]
    """The folders below it."""


def place_of(folders: Sequence[str]) -> Place:
    names = tuple(map(plain, folders))
    split = next(filter(None, (_lookup(_SPLITS, folder) for folder in names)), None)
    for index in reversed(range(len(names))):
        if role := _lookup(_ROLE_FOLDERS, names[index]):
            return Place(split, role, names[:index], names[index + 1 :])
    return Place(split, None, names, ())


def is_distinguishing(folder: str) -> bool:
    """False for a folder that only names a split or a role. CL3AN has two folders of inputs."""
    place = place_of([folder])
    return plain(folder) in ("in_cr", "in_sh") or not (place.split or place.role)


def role_of(path: PurePath) -> str | None:
    """input, truth, mask, depth, normal, or None. `path` is relative to the data set."""
    return place_of(path.parts[:-1]).role or role_by_ending(path.stem)


def role_by_ending(stem: str) -> str | None:
    return _lookup(_ROLE_ENDINGS, plain(stem), ".+")


def key_of(stem: str) -> str:
    """The part of a name that an input and its truth share: `0_in` and `0_gt` are both `0`."""
    return _ENDING.sub("", plain(stem))


def scene_of(stem: str) -> str:
    """`10_14_IN` and ISTD's `10-3` are scene `10`. `IMG_0042` is a scene of its own."""
    key = key_of(stem)
    match = _SCENE.match(key)
    if match and match[0] in _CAMERA_PREFIXES:
        return "_".join(key.split("_")[:2])
    return match[0] if match else key


class Counterparts(Generic[T]):
    """Finds the truth, or the map, that belongs to an image."""

    def __init__(self, candidates: Iterable[tuple[PurePath, T]]) -> None:
        self._by_key: dict[str, list[tuple[PurePath, T]]] = defaultdict(list)
        self._by_folder: dict[tuple[object, ...], list[tuple[PurePath, T]]] = defaultdict(list)
        for path, item in candidates:
            self._by_key[key_of(path.stem)].append((path, item))
            self._by_folder[key_of(path.stem), *_folders(path)].append((path, item))

    def find(self, path: PurePath, *, shared: bool = True) -> T | None:
        """The candidate of the same name or, if `shared`, the one named after the scene."""
        own = key_of(path.stem)
        for key in (own, scene_of(path.stem), own.rpartition("_")[0]) if shared else (own,):
            found = self._by_key.get(key)
            if found and len(found) > 1:
                found = self._by_folder.get((key, *_folders(path)), found)
                found = _closest(path, found)
            if found:
                return found[0][1]
        return None


def _folders(path: PurePath) -> tuple[str, ...]:
    place = place_of(path.parts[:-1])
    return (*place.outer, *place.inner)


def _closest(path: PurePath, found: list[tuple[PurePath, T]]) -> list[tuple[PurePath, T]]:
    """Of several candidates with one key, the one that shares most of the path."""

    def words(of: PurePath) -> set[str]:
        return {
            *map(plain, of.parts[:-1]),
            f"/{plain(of.stem)}",
            str(place_of(of.parts[:-1]).split),
        }

    shared = [len(words(path) & words(candidate)) for candidate, _ in found]
    best = [entry for entry, count in zip(found, shared, strict=True) if count == max(shared)]
    if len(best) > 1:
        raise CandleError(
            f"{path} could belong to any of {name_some(name for name, _ in best)}; keep one of them"
        )
    return best
