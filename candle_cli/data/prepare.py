"""A resized copy of a data set, split by scene, that is quick to crop from."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from candle_cli.data.checking import describe
from candle_cli.data.layouts import DataSet, find_data_set
from candle_cli.data.manifest import MANIFEST, Entry, Manifest
from candle_cli.data.maps import read_depth, read_normals
from candle_cli.data.names import is_distinguishing
from candle_cli.data.pairs import Pair
from candle_cli.errors import CandleError
from candle_cli.imaging.images import Size, convert, read_header, read_image, write_image
from candle_cli.imaging.resizing import to_working_size
from candle_cli.runtime.files import WriteError, make_output_folder, write_array
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress

_FOLDERS = {"input": "input", "truth": "gt", "depth": "depth", "normal": "normal"}


@dataclass(frozen=True)
class Prepared:
    manifest: Manifest
    orphans: Sequence[Path]
    broken: Sequence[str]
    reused: int
    """Files that an earlier run had already written."""


def prepare(
    root: Path, output: Path, size: Size, share: float, progress: Progress = SILENT
) -> Prepared:
    data_set = find_data_set(root)
    make_output_folder(output, apart_from=[root])
    if (output / MANIFEST).is_file() and (earlier := Manifest.read(output / MANIFEST).size) != size:
        raise CandleError(f"{output} was prepared at {describe(earlier)}; choose another folder")

    planned = [
        (split, pair, _entry(split, pair, root))
        for split, pairs in _splits(data_set, share).items()
        for pair in pairs
    ]
    copies: dict[Path, tuple[str, Path]] = {}
    for _, pair, entry in planned:
        for role in _FOLDERS:
            if source := getattr(pair, role):
                _, other = copies.setdefault(output / getattr(entry, role), (role, source))
                if other != source:
                    raise CandleError(
                        f"{other} and {source} differ only in their extension; keep one"
                    )
    stale = [
        target for target, (role, source) in copies.items() if not _is_current(target, source, size)
    ]

    def copy(target: Path) -> tuple[Path, str | None]:
        role, source = copies[target]
        try:
            _copy(role, source, target, size)
        except WriteError:
            raise
        except CandleError as error:
            return source, str(error)
        return source, None

    outcomes = progress.track("resizing", map_ahead(copy, stale), len(stale))
    broken = {source: problem for source, problem in outcomes if problem}
    splits: dict[str, list[Entry]] = defaultdict(list)
    for split, pair, entry in planned:
        if broken.keys() & {pair.input, pair.truth, pair.depth, pair.normal}:
            continue
        sizes = [read_header(path).size for path in (pair.input, pair.truth)]
        if sizes[0] == sizes[1]:
            splits[split].append(entry)
        else:
            broken[pair.input] = (
                f"{pair.input} is {describe(sizes[0])} but its truth is {describe(sizes[1])}"
            )
    manifest = Manifest(size=size, synthetic=data_set.synthetic, splits=splits)
    manifest.write(output / MANIFEST)
    return Prepared(manifest, data_set.orphans, list(broken.values()), len(copies) - len(stale))


def _splits(data_set: DataSet, share: float) -> dict[str, list[Pair]]:
    if "train" not in data_set.splits:
        return data_set.splits
    training, validation = data_set.for_training(share)
    return data_set.splits | {"train": training, "val": validation}


def _entry(split: str, pair: Pair, root: Path) -> Entry:
    """Copies keep their path below the split and the role, which keeps repeated names apart."""
    paths = {}
    for role, folder in _FOLDERS.items():
        if source := getattr(pair, role):
            *folders, _ = source.relative_to(root).parts
            kept = [name for name in folders if is_distinguishing(name)]
            # BMP is not compressed: ten times faster to read than PNG, and any viewer opens it.
            name = source.stem + (".bmp" if role in ("input", "truth") else ".npy")
            paths[role] = "/".join([split, folder, *kept, name])
    return Entry(name=pair.name, scene=pair.scene, **paths)


def _is_current(target: Path, source: Path, size: Size) -> bool:
    """A copy carries its source's modification time."""
    if (
        not (target.is_file() and source.is_file())
        or target.stat().st_mtime_ns != source.stat().st_mtime_ns
    ):
        return False
    shape = (
        np.load(target, mmap_mode="r").shape[:2]
        if target.suffix == ".npy"
        else read_header(target).size
    )
    return sorted(shape) == sorted(size)


def _copy(role: str, source: Path, target: Path, size: Size) -> None:
    if role in ("input", "truth"):
        write_image(target, convert(to_working_size(read_image(source), size), np.uint8))
    else:
        write_array(
            target, to_working_size((read_depth if role == "depth" else read_normals)(source), size)
        )
    status = source.stat()
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
