"""Pairs of files, the scenes that they show, and splitting by scene."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Protocol, TypeVar

from candle_cli.errors import CandleError

_SAMPLE_BYTES = 2**14


@dataclass(frozen=True, slots=True)
class Pair:
    name: str
    """Unique in its data set: the input's path in it."""
    scene: str
    input: Path
    truth: Path
    depth: Path | None = None
    normal: Path | None = None
    origin: str | None = None
    """If the truth was resized or relit from another file, that file's fingerprint."""
    is_copy: bool = False
    """Whether `prepare` resized it."""
    native: "Pair | None" = None
    """For a prepared copy, the files that it was made from. They may be gone."""


class InScene(Protocol):
    @property
    def scene(self) -> str: ...


T = TypeVar("T", bound=InScene)


def file_fingerprint(path: Path) -> str:
    """A hash of a file's size and of three samples of it. It is equal for copies."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, 2)
            digest = hashlib.sha256(str(size).encode())
            is_small = size <= 4 * _SAMPLE_BYTES
            for start in (0,) if is_small else (size // 4, size // 2, 3 * size // 4):
                file.seek(start)
                digest.update(file.read(size if is_small else _SAMPLE_BYTES))
    except OSError as error:
        raise CandleError(f"cannot read {path}: {error.strerror}") from error
    return digest.hexdigest()[:24]


def connected(links: Iterable[tuple[Hashable, Hashable]]) -> dict[Hashable, Hashable]:
    """For each node of a graph, the first-seen node of its connected component."""
    parent: dict[Hashable, Hashable] = {}
    order: dict[Hashable, int] = {}

    def root(node: Hashable) -> Hashable:
        order.setdefault(node, len(order))
        while parent.setdefault(node, node) != node:
            parent[node] = node = parent[parent[node]]
        return node

    for link in links:
        first, second = sorted(map(root, link), key=order.__getitem__)
        parent[second] = first
    return {node: root(node) for node in list(parent)}


def settle_scenes(scenes: Sequence[str], truths: Sequence[Path]) -> list[str]:
    """Correct the scenes that names suggest, by what the truth files show.

    Copies of one truth are one scene, whatever their names. A word that every name starts with is
    no scene.
    """
    names = {scene.rpartition("/")[2] for scene in scenes}
    if len(names) == 1 and not names.pop().isdigit():
        scenes = [f"{scene}/{truth.stem}" for scene, truth in zip(scenes, truths, strict=True)]
    sizes = {truth: truth.stat().st_size for truth in dict.fromkeys(truths)}
    repeats = Counter(sizes.values())
    contents = {
        truth: (size, _sample_checksum(truth, size) if repeats[size] > 1 else 0)
        for truth, size in sizes.items()
    }
    first_scene: dict[tuple[int, int], str] = {}
    merged: dict[str, str] = {}
    for scene, truth in zip(scenes, truths, strict=True):
        merged.setdefault(scene, merged.get(first_scene.setdefault(contents[truth], scene), scene))
    return [merged[scene] for scene in scenes]


def _sample_checksum(path: Path, size: int) -> int:
    with path.open("rb") as file:
        file.seek(max(0, size // 2 - 2**15))
        return zlib.crc32(file.read(2**16))


def with_settled_scenes(pairs: Sequence[Pair]) -> list[Pair]:
    scenes = settle_scenes([pair.scene for pair in pairs], [pair.truth for pair in pairs])
    return [replace(pair, scene=scene) for pair, scene in zip(pairs, scenes, strict=True)]


def split_by_scene(items: Sequence[T], share: float) -> tuple[list[T], list[T]]:
    """The items to train on, and those of held-out scenes. Given two scenes, each side has one.

    Scenes are ranked by a hash of their names, so the split ignores the seed and the file order.
    """
    scenes = sorted({item.scene for item in items}, key=_rank)
    count = min(max(1, round(len(scenes) * share)), len(scenes) - 1)
    held_out = set(scenes[:count])
    return (
        [item for item in items if item.scene not in held_out],
        [item for item in items if item.scene in held_out],
    )


def _rank(scene: str) -> tuple[int, str]:
    return zlib.crc32(scene.encode(errors="replace")), scene
