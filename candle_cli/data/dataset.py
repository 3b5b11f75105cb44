"""Recognising a paired data set, whichever way its folders are laid out."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import TypeAlias

from candle_cli.data.guess.groups import guess_scenes, guess_splits
from candle_cli.data.guess.layout import (
    FoundPairs,
    Match,
    guess_pairs,
    unnamed_folders,
)
from candle_cli.data.guess.names import ParsedName, is_distinguishing, parse_names, scene_of
from candle_cli.data.manifest import (
    MANIFEST,
    SYNTHETIC_MARKER,
    Manifest,
    MarkerOrigins,
    SourceScene,
)
from candle_cli.data.maps import MAP_SUFFIXES
from candle_cli.data.pairs import Pair, content_keys, merge_scenes, split_by_scene
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.io import IMAGE_SUFFIXES
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.settings import read_text
from candle_cli.storage.files import find_files, real_path
from candle_cli.storage.folder_record import inspect_folder, require_finished

VALIDATION_SHARE = 0.1

Finder: TypeAlias = Callable[[Path, Sequence[ParsedName]], FoundPairs]
"""A way to find the pairs among a folder's files: `Patterns`, or a `PairList`."""


@dataclass(frozen=True)
class DataSet:
    root: Path
    splits: dict[str, list[Pair]]
    """Any of train, val and test."""
    orphans: list[Path] = field(default_factory=list)
    """Images that belong to no pair."""
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    """What was left out, and why."""

    def for_training(self, share: float = VALIDATION_SHARE) -> tuple[list[Pair], list[Pair]]:
        """Pairs to train on and to validate on. The test split is in neither."""
        if not self.splits.get("train"):
            held = " and ".join(self.splits) or "splits of unknown role"
            raise CandleError(
                f"{self.root} has no training split, only {held}; "
                "to train on another folder of it, name that folder"
            )
        if self.splits.get("val"):
            return self.splits["train"], self.splits["val"]
        return split_by_scene(self.splits["train"], share)


def find_data_set(root: Path, progress: Progress = SILENT, finder: Finder | None = None) -> DataSet:
    """The pairs below `root`. A folder that a command left unfinished is refused.

    `progress` is told the notes, and which files have changed since a command wrote them.
    """
    if (root / MANIFEST).is_file() and not finder:
        require_finished(root)
        manifest = Manifest.read(root / MANIFEST)
        data_set = DataSet(root, manifest.pairs(root), synthetic=manifest.synthetic)
        if progress is not SILENT:
            inspect_folder(root, find_files(root, MAP_SUFFIXES), progress)
        return data_set

    files = find_files(root, MAP_SUFFIXES)
    # With nobody to tell of changes, a file of each folder is enough to find every record.
    samples = {file.parent: file for file in files}.values()
    inspect_folder(root, samples if progress is SILENT else files, progress)
    names = parse_names([PurePath(*file.parts[len(root.parts) :]) for file in files])
    data_set = _assemble(root, (finder or guess_pairs)(root, names))
    for note in data_set.notes:
        progress.notice(note)
    return data_set


def _assemble(root: Path, found: FoundPairs) -> DataSet:
    guessed = guess_splits([match.input.place for match in found.matches])
    by_split: dict[str | None, list[Match]] = defaultdict(list)
    for match, split in zip(found.matches, guessed, strict=True):
        by_split[match.split or split].append(match)

    notes, orphans = list(found.notes), [root / name.path for name in found.orphans]
    if orphans:
        notes.append(f"{counted(len(orphans), 'image')} with no partner: {name_some(orphans, 20)}")
    if unknown := by_split.pop(None, []):
        folders = dict.fromkeys(root / match.input.path.parent for match in unknown)
        notes.append(
            f"left out {counted(len(unknown), 'pair')} of a split whose role is unknown: "
            f"{name_some(folders)}. Call its folder train, val or test, or name it as a data set"
        )
    if unnamed := unnamed_folders(by_split.get("train", ())):
        notes.append(f"taken as training data, though not named so: {name_some(unnamed, 8)}")

    lineage = Provenance(root)
    splits = {
        split: lineage.inherit(_pairs(root, matches))
        for split, matches in by_split.items()
        if split
    }
    files = (path for pairs in splits.values() for pair in pairs for path in (pair.input, pair.gt))
    return DataSet(root, splits, orphans, lineage.is_synthetic(files), notes)


def _pairs(root: Path, matches: Sequence[Match]) -> list[Pair]:
    gts = [root / match.gt.path for match in matches]
    if all(match.scene for match in matches):
        scenes = merge_scenes([str(m.scene) for m in matches], content_keys(gts))
    else:
        scenes = guess_scenes([m.input for m in matches], [m.gt for m in matches], gts)
    return [
        Pair(
            match.input.path.as_posix(),
            scene,
            root / match.input.path,
            gt,
            root / match.depth.path if match.depth else None,
            root / match.normal.path if match.normal else None,
        )
        for match, scene, gt in zip(matches, scenes, gts, strict=True)
    ]


@dataclass(frozen=True)
class _FolderIndex:
    """What one folder's manifest or mark says."""

    synthetic: bool = False
    copies: dict[Path, Pair] = field(default_factory=dict)
    """By input."""
    origins: dict[str, SourceScene] = field(default_factory=dict)


class Provenance:
    """Reads each manifest and mark once. Links are followed, so a subset of links is known too."""

    def __init__(self, root: Path) -> None:
        self._root = real_path(root)
        self._homes: dict[Path, _FolderIndex | None] = {}
        self._above: dict[Path, list[_FolderIndex]] = {}

    def is_synthetic(self, files: Iterable[Path]) -> bool:
        return (self._root / SYNTHETIC_MARKER).is_file() or any(
            home.synthetic for file in files for home in self._homes_of(real_path(file))
        )

    def inherit(self, pairs: list[Pair]) -> list[Pair]:
        """The pairs with their origins and native files. Those of one real scene are joined."""
        heirs, sources = [], []
        for pair in pairs:
            path, source = real_path(pair.input), f"own {pair.scene}"
            for home in self._homes_of(path):
                if copy := home.copies.get(path):
                    pair = replace(pair, origin=copy.origin, is_copy=True, native=copy.native)
                    source = f"{id(home)} {copy.scene}"
                elif origin := home.origins.get(scene_of(path.stem)):
                    pair, source = replace(pair, origin=origin.truth), f"{id(home)} {origin.scene}"
            heirs.append(pair)
            sources.append(source)
        scenes = merge_scenes([pair.scene for pair in heirs], sources)
        return [replace(pair, scene=scene) for pair, scene in zip(heirs, scenes, strict=True)]

    def _homes_of(self, file: Path) -> list[_FolderIndex]:
        """A record speaks only for its own split and role folders, not for all that lies below."""
        if file.parent not in self._above:
            steps = zip(file.parents, file.parents[1:], strict=False)
            homes = (self._home(top) for step, top in steps if not is_distinguishing(step.name))
            self._above[file.parent] = list(filter(None, homes))
        return self._above[file.parent]

    def _home(self, folder: Path) -> _FolderIndex | None:
        if folder not in self._homes:
            self._homes[folder] = _read_index(folder)
        return self._homes[folder]


def _read_index(folder: Path) -> _FolderIndex | None:
    if (folder / MANIFEST).is_file():
        manifest = Manifest.read(folder / MANIFEST)
        copies = {pair.input: pair for pairs in manifest.pairs(folder).values() for pair in pairs}
        return _FolderIndex(manifest.synthetic, copies)
    if (mark := folder / SYNTHETIC_MARKER).is_file():
        try:
            document = json.loads(read_text(mark))
        except json.JSONDecodeError as error:
            raise CandleError(f"{mark} is not valid JSON: {error}") from error
        return _FolderIndex(True, origins=MarkerOrigins.parse(document, mark).origins)
    return None


def is_synthetic(folder: Path) -> bool:
    """Whether `synth` or `render` made any image in a folder, or what it was prepared from."""
    files = find_files(folder, IMAGE_SUFFIXES) if folder.is_dir() else [folder]
    return Provenance(folder).is_synthetic(files)
