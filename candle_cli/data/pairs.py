"""The `Pair` type, and operations on lists of pairs: splitting and hashing them."""

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol, TypeVar

from candle_cli.doubts import refuse
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.hashing import sampled_hash, text_hash


@dataclass(frozen=True, slots=True)
class Pair:
    """The files of one input and its ground truth, with optional depth and normal maps."""

    name: str
    """The input's path in its data set, which is unique there."""
    scene: str
    """Pairs of one scene always stay in the same split."""
    input: Path
    gt: Path
    depth: Path | None = None
    normal: Path | None = None
    origin: str | None = None
    """If the ground truth was resized or relit from another file, that file's `sampled_hash`."""
    is_copy: bool = False
    """Whether this is a resized copy that `prepare` wrote."""
    native: "Pair | None" = None
    """For a copy, the full-size files that it was made from. They may no longer exist."""
    input_origin: str | None = None
    """For a copy, the `sampled_hash` of the input that it was made from."""


class InScene(Protocol):
    @property
    def scene(self) -> str: ...


T = TypeVar("T", bound=InScene)


def held_out_count(scene_count: int, fraction: float) -> int:
    """With two or more scenes, each side of a split gets at least one."""
    return min(max(1, round(scene_count * fraction)), scene_count - 1)


def split_by_scene(
    items: Sequence[T], fraction: float, progress: Progress = SILENT
) -> tuple[list[T], list[T]]:
    """Return the training items and the validation items, which are `fraction` of the scenes.

    Scenes are ranked by a hash of their names, so the split depends neither on the seed nor on the
    order of the files.
    """
    scenes = sorted({item.scene for item in items}, key=_rank)
    held_out = set(scenes[: held_out_count(len(scenes), fraction)])
    training = [item for item in items if item.scene not in held_out]
    validation = [item for item in items if item.scene in held_out]
    if validation and _is_far_from(len(validation), len(items), fraction):
        largest, size = Counter(item.scene for item in items).most_common(1)[0]
        progress.notice(
            f"holding out {len(validation)} of {len(items)} pairs for validation, which is "
            f"{len(validation) / len(items):.0%} and not the {fraction * 100:g}% asked for. "
            f"Scenes stay whole, and the largest of the {len(scenes)}, {largest}, has "
            f"{counted(size, 'pair')}. To state the scenes yourself, use candle prepare --pairs"
        )
    return training, validation


def _is_far_from(held_out: int, total: int, fraction: float) -> bool:
    """Whether a side of the split is off by half of its size, and by more than rounding."""
    due = fraction * total
    sides = ((held_out, due), (total - held_out, total - due))
    return abs(held_out - due) > 2 and any(max(side) > 1.5 * min(side) for side in sides)


def _rank(scene: str) -> tuple[int, str]:
    return zlib.crc32(scene.encode(errors="replace")), scene


def content_keys(files: Sequence[Path]) -> list[str]:
    """A key for each file, which is equal for identical files.

    An unreadable file gets a key of its own. Its error is raised later, when it is used.
    """
    contents = {file: str(file) for file in files}
    for file in contents:
        with suppress(CandleError):
            contents[file] = sampled_hash(file)
    return [contents[file] for file in files]


def merge_scenes(scenes: Sequence[str], contents: Sequence[str]) -> list[str]:
    """Merge the scenes that have a content key in common. The first one gives the name."""
    from scipy.cluster.hierarchy import DisjointSet  # It is slow to import.

    groups = DisjointSet(scenes)
    first_with: dict[str, str] = {}
    for scene, content in zip(scenes, contents, strict=True):
        groups.merge(scene, first_with.setdefault(content, scene))
    names: dict[str, str] = {}
    return [names.setdefault(groups[scene], scene) for scene in scenes]


def origin_of(pair: Pair) -> str:
    """The hash of the original ground truth file, before any resizing or relighting."""
    return pair.origin or sampled_hash(pair.gt)


def pairs_hash(pairs: Iterable[Pair]) -> str:
    """A hash of the pairs' contents and order, to detect changed data on resume."""
    of_file = cache(sampled_hash)
    files = ((pair.input, pair.gt, pair.depth, pair.normal) for pair in pairs)
    hashes = (" ".join(of_file(path) if path else "-" for path in paths) for paths in files)
    return text_hash("".join(hashes))[:32]


def without_held_out(
    data_sets: Sequence[tuple[Sequence[Pair], Sequence[Pair]]], progress: Progress = SILENT
) -> list[list[Pair]]:
    """Prevent leakage: drop the training pairs of scenes that any data set validates on.

    Each data set is given as (training pairs, held-out pairs). Scenes are compared by `origin_of`,
    because a scene's name means nothing in another data set.
    """
    of_file = cache(sampled_hash)
    held_out = [pair for _, pairs in data_sets for pair in pairs]
    training = [(number, pair) for number, (pairs, _) in enumerate(data_sets) for pair in pairs]
    # The held-out pairs come first, so a scene that is merged with them takes their name.
    scenes = ["held out"] * len(held_out) + [f"{number} {pair.scene}" for number, pair in training]
    pairs = [*held_out, *(pair for _, pair in training)]
    scenes = merge_scenes(scenes, [pair.origin or of_file(pair.gt) for pair in pairs])
    kept: list[list[Pair]] = [[] for _ in data_sets]
    left_out: list[Pair] = []
    for (number, pair), scene in zip(training, scenes[len(held_out) :], strict=True):
        (left_out if scene == "held out" else kept[number]).append(pair)
    if left_out:
        progress.notice(
            f"left out {counted(len(left_out), 'training pair')} of scenes that are held out for "
            f"validation: {name_some((pair.input for pair in left_out), 3)}"
        )
    return kept


def native_pairs(pairs: Sequence[Pair], progress: Progress = SILENT) -> list[Pair]:
    """Replace prepared copies with their full-size originals. Refuse if one is gone or changed."""
    if any(pair.is_copy and not pair.native for pair in pairs):
        progress.notice("these prepared images do not record their originals, so they are used")
        return list(pairs)
    for pair in pairs:
        if not (native := pair.native):
            continue
        files = filter(None, (native.input, native.gt, native.depth, native.normal))
        if gone := [path for path in files if not path.is_file()]:
            problem = f"{gone[0]} is gone"
        elif origin_of(native) != origin_of(pair):
            problem = f"{native.gt} has changed since it was prepared"
        else:
            continue
        refuse(
            "resized-copies",
            f"this needs the full-size originals of the prepared images, but {problem}. Name the "
            "original folder, or prepare it again",
        )
        return list(pairs)
    return [pair.native or pair for pair in pairs]
