"""Opening a folder as a `DataSet`: its pairs, grouped into splits and scenes."""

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
from candle_cli.storage.records import require_finished, verify_folder

VALIDATION_SHARE = 0.1

Finder: TypeAlias = Callable[[Path, Sequence[ParsedName]], FoundPairs]
"""Finds the pairs among a folder's files: `guess_pairs`, a `Patterns` or a `PairList`."""


@dataclass(frozen=True)
class DataSet:
    root: Path
    splits: dict[str, list[Pair]]
    """The keys are any of "train", "val" and "test"."""
    orphans: list[Path] = field(default_factory=list)
    """Images that belong to no pair."""
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    """Messages for the user about what was left out, and why."""

    def for_training(self, share: float = VALIDATION_SHARE) -> tuple[list[Pair], list[Pair]]:
        """Return the training pairs and the validation pairs. The test split is in neither.

        Without a validation split, `share` is the fraction of the training scenes to hold out.
        """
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
    """Find the pairs below `root`. Without a manifest or a `finder`, they are guessed from names.

    A folder that a command left unfinished is refused. `progress` receives the data set's notes,
    and a notice about any file that changed after a command wrote it.
    """
    if (root / MANIFEST).is_file() and not finder:
        require_finished(root)
        manifest = Manifest.read(root / MANIFEST)
        data_set = DataSet(root, manifest.pairs(root), synthetic=manifest.synthetic)
        if progress is not SILENT:
            verify_folder(root, find_files(root, MAP_SUFFIXES), progress)
        return data_set

    files = find_files(root, MAP_SUFFIXES)
    # If changes are not reported, one file per folder is enough to find unfinished records.
    samples = {file.parent: file for file in files}.values()
    verify_folder(root, samples if progress is SILENT else files, progress)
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

    lookup = _OriginLookup(root)
    splits = {
        split: lookup.annotate(_pairs(root, matches))
        for split, matches in by_split.items()
        if split
    }
    files = (path for pairs in splits.values() for pair in pairs for path in (pair.input, pair.gt))
    return DataSet(root, splits, orphans, lookup.is_synthetic(files), notes)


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
    """What one folder's manifest or marker file says."""

    synthetic: bool = False
    copies: dict[Path, Pair] = field(default_factory=dict)
    """Each pair, by the paths of both its input and its ground truth."""
    origins: dict[str, SourceScene] = field(default_factory=dict)


class _OriginLookup:
    """Looks up where images came from, in the manifests and marker files above them.

    Symbolic links are followed, so this also works for a subset that is made of links.
    """

    def __init__(self, root: Path) -> None:
        self._root = real_path(root)
        self._indexes: dict[Path, _FolderIndex | None] = {}
        self._above: dict[Path, list[_FolderIndex]] = {}

    def is_synthetic(self, files: Iterable[Path]) -> bool:
        return (self._root / SYNTHETIC_MARKER).is_file() or any(
            index.synthetic for file in files for index in self._indexes_of(real_path(file))
        )

    def annotate(self, pairs: list[Pair]) -> list[Pair]:
        """Fill in each pair's `origin` and `native`, and merge scenes with the same source."""
        updated, sources = [], []
        for pair in pairs:
            path, source = real_path(pair.input), f"own {pair.scene}"
            for index in self._indexes_of(path):
                if copy := index.copies.get(path):
                    pair = replace(pair, origin=copy.origin, is_copy=True, native=copy.native)
                    source = f"{id(index)} {copy.scene}"
                elif origin := index.origins.get(scene_of(path.stem)):
                    pair, source = replace(pair, origin=origin.truth), f"{id(index)} {origin.scene}"
            updated.append(pair)
            sources.append(source)
        scenes = merge_scenes([pair.scene for pair in updated], sources)
        return [replace(pair, scene=scene) for pair, scene in zip(updated, scenes, strict=True)]

    def origin(self, gt: Path) -> str | None:
        path = real_path(gt)
        for index in self._indexes_of(path):
            if copy := index.copies.get(path):
                return copy.origin
            if source := index.origins.get(scene_of(path.stem)):
                return source.truth
        return None

    def _indexes_of(self, file: Path) -> list[_FolderIndex]:
        """The indexes that cover a file. Each covers only its own split and role folders."""
        if file.parent not in self._above:
            steps = zip(file.parents, file.parents[1:], strict=False)
            indexes = (self._index(top) for step, top in steps if not is_distinguishing(step.name))
            self._above[file.parent] = list(filter(None, indexes))
        return self._above[file.parent]

    def _index(self, folder: Path) -> _FolderIndex | None:
        if folder not in self._indexes:
            self._indexes[folder] = _read_index(folder)
        return self._indexes[folder]


def _read_index(folder: Path) -> _FolderIndex | None:
    if (folder / MANIFEST).is_file():
        manifest = Manifest.read(folder / MANIFEST)
        pairs = [pair for pairs in manifest.pairs(folder).values() for pair in pairs]
        copies = {path: pair for pair in pairs for path in (pair.input, pair.gt)}
        return _FolderIndex(manifest.synthetic, copies)
    if (marker := folder / SYNTHETIC_MARKER).is_file():
        try:
            document = json.loads(read_text(marker))
        except json.JSONDecodeError as error:
            raise CandleError(f"{marker} is not valid JSON: {error}") from error
        return _FolderIndex(True, origins=MarkerOrigins.parse(document, marker).origins)
    return None


def recorded_origins(gts: Sequence[Path]) -> list[str | None]:
    """For each ground truth that was resized or relit, the hash of the file it was made from."""
    return list(map(_OriginLookup(Path()).origin, gts))


def is_synthetic(folder: Path) -> bool:
    """Whether `synth` or `render` made any image in a folder, or the source of a prepared one."""
    files = find_files(folder, IMAGE_SUFFIXES) if folder.is_dir() else [folder]
    return _OriginLookup(folder).is_synthetic(files)
