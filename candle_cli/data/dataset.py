"""Opening a folder as a `DataSet`: its pairs, grouped into splits and scenes."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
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
    PAIR_LIST,
    SYNTHETIC_MARKER,
    Manifest,
    Marker,
    SourceScene,
)
from candle_cli.data.maps import MAP_SUFFIXES
from candle_cli.data.pairs import Pair, content_keys, merge_scenes, split_by_scene
from candle_cli.doubts import refuse
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.reading import IMAGE_SUFFIXES
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import find_files, real_path
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.records import FolderRecord, verify_folder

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
    allowed: tuple[str, ...] = ()

    def for_training(
        self, share: float = VALIDATION_SHARE, progress: Progress = SILENT
    ) -> tuple[list[Pair], list[Pair]]:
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
        return split_by_scene(self.splits["train"], share, progress)


def find_data_set(root: Path, progress: Progress = SILENT, finder: Finder | None = None) -> DataSet:
    """Find the pairs below `root`. Without a manifest or a `finder`, they are guessed from names.

    A folder that candle wrote is refused if it is unfinished or was edited. `progress` receives the
    data set's notes.
    """
    files = find_files(root, MAP_SUFFIXES)
    # Hashing is slow, so a run's other processes, which are silent, check one file of each folder.
    checked = {file.parent: file for file in files}.values() if progress is SILENT else files
    status = verify_folder(root, checked)
    for folder in status.records:
        _check_pair_list(folder)
    if status.changed:
        refuse(
            "changed-files",
            f"{name_some(status.changed, 3)} changed after candle wrote {root}. Edit the original "
            "files instead, and make the folder again",
        )
    if (root / MANIFEST).is_file() and not finder:
        manifest = Manifest.read(root / MANIFEST)
        splits = manifest.pairs(root)
        return DataSet(root, splits, synthetic=manifest.synthetic, allowed=manifest.allowed)

    depth = len(root.parts)
    names = parse_names([PurePath(*file.parts[depth:]) for file in files])
    data_set = _assemble(root, (finder or guess_pairs)(root, names))
    for note in data_set.notes:
        progress.notice(note)
    return data_set


def _check_pair_list(root: Path) -> None:
    """Commands read the manifest, so an edit of `pairs.csv` counts only after another `prepare`."""
    record, path = FolderRecord.read_in(root), root / PAIR_LIST
    if not (record and PAIR_LIST in record.files and path.is_file()):
        return
    applied = (record.model_extra or {}).get("pair_list_sha256") or record.files[PAIR_LIST].sha256
    if file_hash(path) != applied:
        manifest = Manifest.read(root / MANIFEST)
        source, size = manifest.source_folder(root) or "DATA", "{}x{}".format(*manifest.size)
        command = ["candle", "prepare", source, "--pairs", path, "-o", root, "--size", size]
        refuse(
            "changed-files",
            f"{path} was edited, and the edits are not in use yet. To apply them, run: "
            + shlex.join(map(str, command)),
        )


def _assemble(root: Path, found: FoundPairs) -> DataSet:
    guessed = guess_splits([match.input.place for match in found.matches])
    by_split: dict[str | None, list[Match]] = defaultdict(list)
    for match, split in zip(found.matches, guessed, strict=True):
        by_split[match.split or split].append(match)

    notes, orphans = list(found.notes), [root / name.path for name in found.orphans]
    if orphans:  # A folder that is linked into several splits has its partners in only one of them.
        partnered = {real_path(root / path) for path in {match.gt.path for match in found.matches}}
        orphans = [path for path in orphans if real_path(path) not in partnered]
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

    lookup = _OriginLookup()
    splits = {
        split: lookup.annotate(_pairs(root, matches))
        for split, matches in by_split.items()
        if split
    }
    files = (path for pairs in splits.values() for pair in pairs for path in (pair.input, pair.gt))
    return DataSet(root, splits, orphans, lookup.is_synthetic(root, files), notes)


def _pairs(root: Path, matches: Sequence[Match]) -> list[Pair]:
    below_root = cache(root.joinpath)  # Many inputs may share one ground truth.
    gts = [below_root(match.gt.path) for match in matches]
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

    def __init__(self) -> None:
        self._read_index = cache(_read_index)
        self._indexes_above = cache(self._find_indexes_above)

    def is_synthetic(self, root: Path, files: Iterable[Path]) -> bool:
        return (root / SYNTHETIC_MARKER).is_file() or any(
            index.synthetic for file in files for index, _ in self._indexes_of(file)
        )

    def annotate(self, pairs: list[Pair]) -> list[Pair]:
        """Fill in each pair's `origin` and `native`, and merge scenes with the same source."""
        updated, sources = [], []
        for pair in pairs:
            source = f"own {pair.scene}"
            for index, path in self._indexes_of(pair.input):
                if copy := index.copies.get(path):
                    pair = replace(pair, origin=copy.origin, is_copy=True, native=copy.native)
                    pair = replace(pair, input_origin=copy.input_origin)
                    source = f"{id(index)} {copy.scene}"
                elif origin := index.origins.get(scene_of(path.stem)):
                    pair, source = replace(pair, origin=origin.truth), f"{id(index)} {origin.scene}"
            updated.append(pair)
            sources.append(source)
        scenes = merge_scenes([pair.scene for pair in updated], sources)
        return [replace(pair, scene=scene) for pair, scene in zip(updated, scenes, strict=True)]

    def origin(self, gt: Path) -> str | None:
        for index, path in self._indexes_of(gt):
            if copy := index.copies.get(path):
                return copy.origin
            if source := index.origins.get(scene_of(path.stem)):
                return source.truth
        return None

    def _indexes_of(self, file: Path) -> list[tuple[_FolderIndex, Path]]:
        """The indexes that cover a file, each with the file's real path."""
        file = real_path(file) if file.is_symlink() else file
        folder, indexes = self._indexes_above(file.parent)
        return [(index, folder / file.name) for index in indexes]

    def _find_indexes_above(self, folder: Path) -> tuple[Path, list[_FolderIndex]]:
        """A folder's real path, and the indexes that cover it.

        An index covers the folders beside it that are named as a split or a role, such as `train`.
        """
        real = real_path(folder)
        tops = (step.parent for step in (real, *real.parents) if not is_distinguishing(step.name))
        return real, list(filter(None, map(self._read_index, tops)))


def _read_index(folder: Path) -> _FolderIndex | None:
    if (folder / MANIFEST).is_file():
        manifest = Manifest.read(folder / MANIFEST)
        pairs = [pair for pairs in manifest.pairs(folder).values() for pair in pairs]
        copies = {path: pair for pair in pairs for path in (pair.input, pair.gt)}
        return _FolderIndex(manifest.synthetic, copies)
    if (marker := folder / SYNTHETIC_MARKER).is_file():
        return _FolderIndex(True, origins=Marker.read(marker).origins)
    return None


def with_origins(pairs: list[Pair]) -> list[Pair]:
    """Add what the manifests and marker files say about where the pairs came from."""
    return _OriginLookup().annotate(pairs)


def recorded_origins(gts: Sequence[Path]) -> list[str | None]:
    """For each ground truth that was resized or relit, the hash of the file it was made from."""
    return list(map(_OriginLookup().origin, gts))


def is_synthetic(folder: Path) -> bool:
    """Whether `synth` or `render` made any image in a folder, or the source of a prepared one."""
    files = find_files(folder, IMAGE_SUFFIXES) if folder.is_dir() else [folder]
    return _OriginLookup().is_synthetic(folder, files)
