"""Knowing a truth again in another data set, and a list of pairs in another folder."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from pathlib import Path

from candle_cli.data.pairs import Pair, connected, file_fingerprint
from candle_cli.errors import counted, name_some
from candle_cli.runtime.progress import SILENT, Progress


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
    group = connected(links)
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
