"""Pairs of files, and splitting them by scene."""

import hashlib
import zlib
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol, TypeVar

from candle_cli.errors import CandleError, counted, name_some
from candle_cli.runtime.progress import SILENT, Progress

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


def connected_components(links: Iterable[tuple[Hashable, Hashable]]) -> dict[Hashable, Hashable]:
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


def content_keys(files: Sequence[Path]) -> list[str]:
    """Equal for copies. A file that cannot be read equals no other, and fails where it is used."""
    contents = {file: str(file) for file in files}
    for file in contents:
        with suppress(CandleError):
            contents[file] = file_fingerprint(file)
    return [contents[file] for file in files]


def merge_scenes(scenes: Sequence[str], contents: Sequence[str]) -> list[str]:
    """Join the scenes that share a content, under the first one's name."""
    first = connected_components(
        (scene, (content,)) for scene, content in zip(scenes, contents, strict=True)
    )
    return [str(first[scene]) for scene in scenes]


def origin_of(pair: Pair) -> str:
    """The fingerprint of the file that the pair's truth is, or was made from."""
    return pair.origin or file_fingerprint(pair.gt)


def fingerprint(pairs: Iterable[Pair]) -> str:
    """The same for the same files in the same order, wherever their folder lies."""
    of_file = cache(file_fingerprint)
    digest = hashlib.sha256()
    for pair in pairs:
        files: tuple[Path | None, ...] = (pair.input, pair.gt, pair.depth, pair.normal)
        digest.update(" ".join(of_file(path) if path else "-" for path in files).encode())
    return digest.hexdigest()[:32]


def without_held_out(
    data_sets: Sequence[tuple[Sequence[Pair], Sequence[Pair]]], progress: Progress = SILENT
) -> list[list[Pair]]:
    """Each set's training pairs, without the scenes that any of the sets holds out.

    A set is given as its training pairs and its held-out pairs. Scenes are the same if they share
    a truth's origin, since their names mean nothing in another folder.
    """
    of_file = cache(file_fingerprint)
    links: list[tuple[Hashable, Hashable]] = []
    for number, (training, held_out) in enumerate(data_sets):
        links += (((number, pair.scene), pair.origin or of_file(pair.gt)) for pair in training)
        links += (("held out", pair.origin or of_file(pair.gt)) for pair in held_out)
    group = connected_components(links)
    kept: list[list[Pair]] = [[] for _ in data_sets]
    left_out: list[Pair] = []
    for number, (training, _) in enumerate(data_sets):
        for pair in training:
            is_held_out = group[number, pair.scene] == group.get("held out")
            (left_out if is_held_out else kept[number]).append(pair)
    if left_out:
        progress.notice(
            f"left out {counted(len(left_out), 'training pair')} of scenes that are held out for "
            f"validation: {name_some((pair.input for pair in left_out), 3)}"
        )
    return kept


def native_pairs(pairs: Sequence[Pair], progress: Progress = SILENT) -> list[Pair]:
    """The pairs at their native size, or the prepared copies, with a notice, if that cannot be."""
    natives = [pair.native or pair for pair in pairs]
    unknown = [pair.input for pair in pairs if pair.is_copy and not pair.native]
    gone = [
        path
        for pair in pairs
        if pair.native
        for path in (pair.native.input, pair.native.gt, pair.native.depth, pair.native.normal)
        if path and not path.is_file()
    ]
    if not gone and not unknown:
        changed = [
            pair.native.gt
            for pair in pairs
            if pair.native and origin_of(pair.native) != origin_of(pair)
        ]
        if not changed:
            return natives
        cause = f"{changed[0]} has changed since it was prepared"
    elif gone:
        cause = f"{gone[0]}, from which they were prepared, is gone"
    else:
        cause = "an earlier version prepared them, and did not record where they came from"
    progress.notice(
        f"using the resized copies, not the native size: {cause}. Name the original folder, or "
        "prepare it again"
    )
    return list(pairs)
