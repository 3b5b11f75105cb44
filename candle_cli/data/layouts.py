"""Recognising a paired data set, whichever way its folders are laid out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import TypeAlias

from candle_cli.data.finding import Found, Match, NoPairsError, by_usual_names, unnamed_folders
from candle_cli.data.lineage import Lineage
from candle_cli.data.manifest import MANIFEST, Manifest
from candle_cli.data.maps import MAP_SUFFIXES
from candle_cli.data.names import Name, read_names
from candle_cli.data.pairs import Pair, split_by_scene
from candle_cli.data.scenes import contents_of, find_scenes, merge_scenes
from candle_cli.data.splits import settle_splits
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import find_files
from candle_cli.storage.folder_record import inspect_folder, require_finished

__all__ = ["VALIDATION_SHARE", "DataSet", "Finder", "NoPairsError", "find_data_set"]

VALIDATION_SHARE = 0.1

Finder: TypeAlias = Callable[[Path, Sequence[Name]], Found]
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
    names = read_names([PurePath(*file.parts[len(root.parts) :]) for file in files])
    data_set = _assemble(root, (finder or by_usual_names)(root, names))
    for note in data_set.notes:
        progress.notice(note)
    return data_set


def _assemble(root: Path, found: Found) -> DataSet:
    guessed = settle_splits([match.input.place for match in found.matches])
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

    lineage = Lineage(root)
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
        scenes = merge_scenes([str(m.scene) for m in matches], contents_of(gts))
    else:
        scenes = find_scenes([m.input for m in matches], [m.gt for m in matches], gts)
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
