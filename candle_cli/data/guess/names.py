"""Parsing a path into its role, its split, and the part of its name that is used for pairing."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

from candle_cli.data.guess import vocabulary

Folders: TypeAlias = tuple[str, ...]

_CERTAIN_ENDING = re.compile(
    rf"(?<=.)_({'|'.join(vocabulary.CERTAIN_ENDINGS.values())}|depth|normal)$"
)
_ROLE_ENDING = re.compile(
    "|".join(f"(?P<{role}>.+_({words}))" for role, words in vocabulary.CERTAIN_ENDINGS.items())
)
_LIKELY = "|".join(vocabulary.LIKELY_WORDS.values())
_WHOLE = re.compile(rf"(?P<word>{_LIKELY})")
_ENDING = re.compile(rf"(?P<rest>.+?)[-_ .](?P<word>{_LIKELY})")
_PREFIX = re.compile(rf"(?P<word>{_LIKELY})([-_ ]|(?=\d))(?P<rest>.+)")
_SCALE = re.compile(f"({vocabulary.SCALE})$")
_SCENE = re.compile(r"\d+(?=-\d+$)|[^_]+(?=_)")


def fold_case(name: str) -> str:
    """Normalise a name for comparison: lower case, and accents in Unicode's composed form."""
    return unicodedata.normalize("NFC", name).casefold()


def _lookup(patterns: Mapping[str, str], name: str, around: str = "({})") -> str | None:
    return next((k for k, v in patterns.items() if re.fullmatch(around.format(v), name)), None)


@lru_cache(2**17)
def key_of(stem: str) -> str:
    """A name without its certain ending: `0_in` and `0_gt` both give `0`."""
    return _CERTAIN_ENDING.sub("", fold_case(stem))


def _role_word(stem: str) -> str:
    match = _WHOLE.fullmatch(stem) or _ENDING.fullmatch(stem) or _PREFIX.fullmatch(stem)
    return match["word"] if match else ""


def core_of(stem: str, *, prefixes: bool = True) -> str:
    """A name without any role words: `007_no_shadow` and `low007` both give `007`."""
    return _cores(stem)[1 if prefixes else 0]


@lru_cache(2**17)
def _cores(stem: str) -> tuple[str, str]:
    """The name without role words at its end, and without those at its start too."""
    if _WHOLE.fullmatch(fold_case(stem)):
        return "", ""
    core = key_of(stem)
    while match := _ENDING.fullmatch(core):
        core = key_of(match["rest"])
    plain, match = _SCALE.sub("", core), _PREFIX.fullmatch(core)
    return plain, _SCALE.sub("", match["rest"]) if match else plain


@lru_cache(2**17)
def scene_of(stem: str) -> str:
    """`10_14_IN` and ISTD's `10-3` are scene `10`. `IMG_0042` is a scene of its own."""
    key = key_of(stem)
    match = _SCENE.match(key)
    if match and match[0] in vocabulary.CAMERA_PREFIXES:
        return "_".join(key.split("_")[:2])
    return match[0] if match else key


def _words(folder: str) -> list[str]:
    words = re.split(r"[-_. ]+", folder)
    return [word for word in words if word and not re.fullmatch(vocabulary.FILLERS, word)]


@lru_cache(4096)
def split_of(folder: str, *, loosely: bool = False) -> str | None:
    """The split that a folder name such as `Test`, `testing_set`, `val_gt` or `train_A` gives.

    With `loosely`, the split may be any one word of the name, as in `SRD_test`.
    """
    name = fold_case(folder)
    words = _words(name)
    if loosely:
        found = {split_of(word) for word in words} - {None}
        return next((split for split in ("test", "val", "train") if split in found), None)
    if _lookup(vocabulary.CERTAIN_FOLDERS, name) or _lookup(vocabulary.LIKELY_WORDS, name):
        return _lookup(vocabulary.SPLITS, name, "({})_.+")
    rest = (role := _likely_folder(name)) and role.rest
    around = f"({{}})({vocabulary.FILLERS})?"
    return _lookup(vocabulary.SPLITS, rest or "_".join(words), around)


class _LikelyRole(NamedTuple):
    role: str
    word: str
    rest: str
    """The other words of the folder's name. Its partner folder must have the same."""


@lru_cache(4096)
def _likely_folder(folder: str) -> _LikelyRole | None:
    """Find a likely role in a folder's name. The longest match wins: `no_shadow`, not `shadow`."""
    words = _words(folder)
    for length in range(len(words), 0, -1):
        for start in reversed(range(len(words) - length + 1)):
            word = "_".join(words[start : start + length])
            if role := _lookup(vocabulary.LIKELY_WORDS, word):
                return _LikelyRole(role, word, "_".join(words[:start] + words[start + length :]))
    return None


@lru_cache(4096)
def _certain_folder(folder: str) -> str | None:
    return _lookup(vocabulary.CERTAIN_FOLDERS, folder)


def is_distinguishing(folder: str) -> bool:
    """Whether a folder's name says more than a split or a role, and so may be a scene's name."""
    name = fold_case(folder)
    return name in vocabulary.DISTINCT_INPUTS or not (split_of(name) or _certain_folder(name))


@dataclass(frozen=True)
class ParsedFolders:
    """What the folders above a file say about it.

    For `Train/input/hall/1.png`, `outer` is ("train",), `inner` is ("hall",), and `folders` is
    ("train", "hall").
    """

    split: str | None
    role: str | None
    is_certain: bool
    outer: Folders
    """The folders above the role folder, or all folders if none gives a role."""
    inner: Folders
    """The folders below the role folder."""
    folders: Folders
    """The folders that partners are compared by: without the role, and with standard split names.
    """


@dataclass(frozen=True)
class ParsedName:
    """What a file's path says about it."""

    path: PurePath
    place: ParsedFolders
    role: str | None
    """One of "input", "truth", "result", "depth", "normal" and "other", or None."""
    is_certain: bool
    stem: str
    """The file's name without its extension, after `fold_case`."""
    key: str
    """See `key_of`."""
    core: str
    """See `core_of`."""


def parse_names(paths: Sequence[PurePath]) -> list[ParsedName]:
    """Parse relative paths. Pass all of a folder's files: a likely word depends on the others."""
    stems = [fold_case(path.stem) for path in paths]
    folded = cache(lambda folders: tuple(map(fold_case, folders)))
    parents = [folded(path.parts[:-1]) for path in paths]
    endings = [match and match.lastgroup for match in map(_ROLE_ENDING.fullmatch, stems)]
    endings_in: dict[Folders, set[str | None]] = defaultdict(set)
    for parent, ending in zip(parents, endings, strict=True):
        endings_in[parent].add(ending)
    role_folders = _role_folders(endings_in)
    places = {parent: _parse_folders(parent, role_folders) for parent in endings_in}

    # A likely word in a file's name counts only where no folder gives a role.
    words = [
        "" if places[parent].role else _role_word(stem)
        for parent, stem in zip(parents, stems, strict=True)
    ]
    words_in: dict[Folders, set[str]] = defaultdict(set)
    for parent, word in zip(parents, words, strict=True):
        words_in[parent].add(word)
    word_roles = {parent: _roles_together(found) for parent, found in words_in.items()}

    names = []
    for path, stem, parent, ending, word in zip(paths, stems, parents, endings, words, strict=True):
        place = places[parent]
        role = place.role or ending or word_roles[parent][word]
        is_certain = place.is_certain if place.role else bool(ending)
        names.append(ParsedName(path, place, role, is_certain, stem, key_of(stem), core_of(stem)))
    return names


def _roles_together(words: Iterable[str]) -> dict[str, str | None]:
    """The role of each word, given that these words occur in the same folder."""
    roles = {word: _lookup(vocabulary.LIKELY_WORDS, word) for word in words}
    if "truth" not in roles.values():
        roles |= {
            word: "truth"
            for word, partner in vocabulary.GT_BESIDE.items()
            if word in roles and partner in roles
        }
    return roles


def _role_folders(endings_in: Mapping[Folders, set[str | None]]) -> dict[Folders, str]:
    """Decide which folders really have the role that a likely word suggests.

    Such a folder needs a sibling with another role, and no certain name in or above it that
    disagrees. If a sibling has a certain name for the same role, the folder gets the role "other".
    """
    below: dict[Folders, set[str | None]] = defaultdict(set)
    for parent, endings in endings_in.items():
        for depth in range(1, len(parent) + 1):
            is_overruled = any(map(_certain_folder, parent[: depth - 1] + parent[depth:]))
            below[parent[:depth]] |= {"overruled"} if is_overruled else endings

    siblings: dict[tuple[Folders, str], dict[Folders, str]] = defaultdict(dict)
    for folder, found in below.items():
        if certain := _certain_folder(folder[-1]):
            word = {"input": "input", "truth": "gt"}.get(certain, folder[-1])
            siblings[folder[:-1], split_of(folder[-1]) or ""][folder] = word
        elif likely := _likely_folder(folder[-1]):
            agreeing = {None, likely.role, "input" if likely.role == "result" else None}
            if found <= agreeing:
                rest = likely.rest or split_of(folder[-1]) or ""
                siblings[folder[:-1], rest][folder] = likely.word

    settled = {}
    for group in siblings.values():
        roles = _roles_together(group.values())
        if len(set(roles.values()) - {"other", None}) < 2:
            continue
        outranking = {_certain_folder(folder[-1]) for folder in group}
        for folder, word in group.items():
            if (role := roles[word]) and (word in vocabulary.GT_BESIDE and role == "truth"):
                settled[folder] = role
            elif role and not _certain_folder(folder[-1]):
                settled[folder] = "other" if role in outranking else role
    return settled


def _parse_folders(parent: Folders, role_folders: Mapping[Folders, str]) -> ParsedFolders:
    """The innermost folder that has a role gives the role. The others may give the split."""
    outer, inner, kept = parent, parent[:0], parent
    role, is_certain, above = None, False, parent
    for depth in range(len(parent), 0, -1):
        folder, likely = parent[depth - 1], role_folders.get(parent[:depth])
        if role := likely or _certain_folder(folder):
            found = _likely_folder(folder) if likely else None
            rest = (found.rest,) if found and found.rest else ()
            outer, inner, above = parent[: depth - 1] + rest, parent[depth:], parent[:depth]
            own = rest or ((folder,) if split_of(folder) else ())
            own = (folder,) if folder in vocabulary.DISTINCT_INPUTS else own
            kept, is_certain = parent[: depth - 1] + own + inner, not likely
            break
    splits = (
        [split_of(folder) for folder in above],
        [split_of(folder) for folder in inner],
        [split_of(folder, loosely=True) for folder in above][::-1],
    )
    split = next(filter(None, (_held_out_first(splits[0]), *splits[1], *splits[2])), None)
    folders = tuple(split_of(folder) or key_of(folder) for folder in kept)
    return ParsedFolders(split, role, is_certain, outer, inner, folders)


def _held_out_first(splits: Sequence[str | None]) -> str | None:
    """Of nested splits, prefer the held-out one: `train/val` is validation data."""
    named = [split for split in splits if split]
    return next((split for split in named if split != "train"), named[0] if named else None)


def role_of(path: PurePath) -> str | None:
    """The role of a single file: from a certain name, or else from its own folder's likely word."""
    (name,) = parse_names([path])
    if name.is_certain or not (likely := _likely_folder(fold_case(path.parent.name))):
        return name.role if name.is_certain else None
    return likely.role if not likely.rest or split_of(likely.rest) else None
