"""Recognising a paired data set, whichever way its folders are laid out."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath

from candle_cli.data.manifest import MANIFEST, SYNTHETIC_MARK, SYNTHETIC_SHEET, Manifest
from candle_cli.data.maps import MAP_SUFFIXES
from candle_cli.data.names import Counterparts, place_of, role_by_ending, scene_of
from candle_cli.data.pairs import Pair, split_by_scene, with_settled_scenes
from candle_cli.errors import CandleError
from candle_cli.runtime.files import find_files

VALIDATION_SHARE = 0.1

_Files = list[tuple[PurePath, Path]]


class NoPairsError(CandleError):
    """The folder holds no inputs with truths."""


@dataclass(frozen=True)
class DataSet:
    root: Path
    splits: dict[str, list[Pair]]
    """Any of train, val and test."""
    orphans: list[Path] = field(default_factory=list)
    """Images that belong to no pair."""
    synthetic: bool = False
    notes: list[str] = field(default_factory=list)
    """What was left out, and why. Tell the user."""

    def for_training(self, share: float = VALIDATION_SHARE) -> tuple[list[Pair], list[Pair]]:
        """Pairs to train on and to validate on. The test split is in neither."""
        if not self.splits.get("train"):
            raise CandleError(
                f"{self.root} has no training split, only {' and '.join(self.splits)}"
            )
        if self.splits.get("val"):
            return self.splits["train"], self.splits["val"]
        return split_by_scene(self.splits["train"], share)


def find_data_set(root: Path) -> DataSet:
    if (root / MANIFEST).is_file():
        manifest = Manifest.read(root / MANIFEST)
        return DataSet(root, manifest.pairs(root), synthetic=manifest.synthetic)

    splits: dict[str, list[Pair]] = defaultdict(list)
    orphans: list[Path] = []
    for (split, outer), roles in _group_files(root).items():
        truths, depths, normals = (
            Counterparts(roles[role]) for role in ("truth", "depth", "normal")
        )
        used = set()
        for name, path in roles["input"]:
            if truth := truths.find(name):
                used.add(truth)
                scene = "/".join((*outer, scene_of(name.stem)))
                depth, normal = depths.find(name, shared=False), normals.find(name, shared=False)
                splits[split].append(Pair(name.as_posix(), scene, path, truth, depth, normal))
            else:
                orphans.append(path)
        orphans += (
            path
            for name, path in roles["truth"] + roles[None]
            if path not in used and name.name != SYNTHETIC_SHEET
        )
    if not splits:
        raise NoPairsError(
            f"no pairs in {root}: expected input/ and gt/ with matching names, or the layout of "
            "CL3AN, Ambient6K, WSRD or ISTD"
        )
    settled = {split: with_settled_scenes(pairs) for split, pairs in splits.items()}
    folders = {root, *(pair.truth.parent.parent for pairs in splits.values() for pair in pairs)}
    synthetic = any((folder / SYNTHETIC_MARK).is_file() for folder in folders)
    return DataSet(root, settled, orphans, synthetic)


def _group_files(root: Path) -> dict[tuple[str, tuple[str, ...]], dict[str | None, _Files]]:
    """Files by split and outer folders, then by role. Pairs never cross such groups."""
    groups: dict[tuple[str, tuple[str, ...]], dict[str | None, _Files]]
    groups = defaultdict(lambda: defaultdict(list))
    cached_place = cache(place_of)
    for path in find_files(root, MAP_SUFFIXES):
        name = PurePath(*path.parts[len(root.parts) :])
        place = cached_place(name.parts[:-1])
        role = place.role or role_by_ending(name.stem)
        if role in ("depth", "normal") or name.suffix.lower() != ".npy":
            groups[place.split or "train", place.outer][role].append((name, path))
    return groups
