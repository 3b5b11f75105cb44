"""Pairs of files, and splitting them by scene."""

import hashlib
import zlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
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
    gt: Path
    depth: Path | None = None
    normal: Path | None = None
    origin: str | None = None
    """If the truth was resized or relit from another file, that file's fingerprint."""
    is_copy: bool = False
    """Whether `prepare` resized it."""
    native: "Pair | None" = None
    """For a prepared copy, the files that it was made from. They may be gone."""

    @property
    def truth(self) -> Path:
        """Another name for `gt`, which users of `PairedDataset.pairs` may rely on."""
        return self.gt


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
