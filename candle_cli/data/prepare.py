"""`candle prepare`: write a resized copy of a data set, split by scene, that is quick to read."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from candle_cli.data.copy_names import ROLE_FOLDERS, name_copies
from candle_cli.data.dataset import DataSet, Finder, find_data_set
from candle_cli.data.explicit import PairList
from candle_cli.data.guess.earlier_rules import by_earlier_rules
from candle_cli.data.guess.vocabulary import SPLITS
from candle_cli.data.manifest import (
    MANIFEST,
    PAIR_LIST,
    SYNTHETIC_MARKER,
    Manifest,
    ManifestEntry,
    PairFiles,
)
from candle_cli.data.maps import read_depth, read_normals
from candle_cli.data.pairs import Pair, origin_of
from candle_cli.data.review import review_pairs
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.arrays import convert, to_working_size
from candle_cli.imaging.io import read_header, read_image, write_image
from candle_cli.imaging.sizes import Size, format_size
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import real_path, to_json, write_array, write_csv, write_text
from candle_cli.storage.hashing import file_hash, file_stamp, sampled_hash
from candle_cli.storage.migrations import unrecorded_copies
from candle_cli.storage.output_folder import OutputFolder, lock_folder

MIN_SIDE, MAX_SIDE = 10, 9999


@dataclass(frozen=True)
class Prepared:
    manifest: Manifest
    orphans: Sequence[Path]
    broken: Sequence[str]
    reused: int
    """The number of files that an earlier run had already written."""
    notes: Sequence[str]


@dataclass(frozen=True)
class _PlannedPair:
    split: str
    pair: Pair
    copies: PairFiles

    def files(self) -> Iterator[tuple[str, str, Path]]:
        """Each copy's name, role and source."""
        for role in ROLE_FOLDERS:
            if source := getattr(self.pair, role):
                yield getattr(self.copies, role), role, source


def prepare_data_set(
    root: Path,
    output: Path,
    size: Size,
    fraction: float,
    progress: Progress = SILENT,
    finder: Finder | None = None,
) -> Prepared:
    """Copy the pairs of `root` to `output` at `size`.

    `fraction` of the training scenes become the validation split, if there is none. A pair with an
    unreadable file is left out, and listed in `Prepared.broken`.
    """
    if not all(MIN_SIDE <= side <= MAX_SIDE for side in size):
        raise CandleError(
            f"cannot prepare at {format_size(size)}: sides are from {MIN_SIDE} to {MAX_SIDE}"
        )
    if not 0 < fraction < 1:
        raise CandleError(f"the validation share must lie between 0 and 1, and is {fraction}")
    data_set, splits = _find_and_split(root, output, fraction, progress, finder)
    planned = [
        _PlannedPair(split, pair, copies)
        for split, pairs in splits.items()
        for pair, copies in zip(pairs, name_copies(split, pairs, root), strict=True)
    ]
    sources = {name: (role, source) for item in planned for name, role, source in item.files()}
    # Each split gets a marker file, so that it still counts as synthetic if it is moved.
    markers = {f"{item.split}/{SYNTHETIC_MARKER}" for item in planned if data_set.synthetic}
    # The user may have edited this folder's own list of pairs. Then it stays as they saved it.
    listed = [finder.path] if isinstance(finder, PairList) else []
    keep = [PAIR_LIST] if real_path(output / PAIR_LIST) in map(real_path, listed) else []
    indexes = [name for name in (MANIFEST, PAIR_LIST, *sorted(markers)) if name not in keep]
    stamps = dict.fromkeys(indexes, None) | {
        name: _stamp(source) for name, (_, source) in sources.items()
    }

    with lock_folder(output, "prepare", [root], progress=progress) as folder:
        originals = [source for _, source in sources.values()]
        _check_earlier(folder, originals, size)
        todo = folder.begin(
            {"size": size},
            stamps,
            keep=keep,
            protected=[*listed, *originals] if listed else [],
            details={"pair_list_sha256": file_hash(listed[0])} if keep else None,
        )
        stale = {name: sources[name] for name in todo if name in sources}
        broken = _copy_all(folder, stale, size, progress)
        usable = [item for item in planned if _is_usable(item, broken)]
        if not usable:
            raise CandleError(f"no pair in {root} can be used: {name_some(broken.values(), 3)}")
        used = {name for item in usable for name, _, _ in item.files()}
        for name in sources.keys() - used:
            folder.remove(name)

        manifest = _manifest(usable, data_set, output, size)
        written = _as_written(manifest, folder)
        notes = review_pairs(written, [item.pair for item in usable], size, progress)
        for note in notes:
            progress.notice(note)
        if not keep:
            _write_pair_list(folder, manifest)
        _write_manifest(folder, manifest, markers)
        folder.finish()
    reused = len(sources) - len(stale)
    return Prepared(
        manifest, data_set.orphans, list(broken.values()), reused, data_set.notes + notes
    )


def _find_and_split(
    root: Path, output: Path, fraction: float, progress: Progress, finder: Finder | None
) -> tuple[DataSet, dict[str, list[Pair]]]:
    """The data set and its splits. A folder that an earlier release prepared keeps its split."""

    def load(progress: Progress = SILENT) -> tuple[DataSet, dict[str, list[Pair]]]:
        data_set = find_data_set(root, progress, finder)
        splits = dict(data_set.splits)
        if not splits:
            raise CandleError(f"{root} has no pairs in a split called train, val or test")
        if "train" in splits:
            splits["train"], splits["val"] = data_set.for_training(fraction, progress)
        return data_set, {split: splits[split] for split in SPLITS if splits.get(split)}

    found = load(progress)
    if not (output / MANIFEST).is_file():
        return found
    before = {entry.name for entry in Manifest.read(output / MANIFEST).splits.get("val", ())}

    def is_as_before(loaded: tuple[DataSet, dict[str, list[Pair]]]) -> bool:
        return {pair.name for pair in loaded[1].get("val", ())} == before

    if is_as_before(found) or not (earlier := by_earlier_rules(load, is_as_before)):
        return found
    progress.notice(
        f"{output} keeps the split that an earlier version gave it; for today's, which is better, "
        "prepare into a new folder"
    )
    return earlier


def _stamp(source: Path) -> str | None:
    """A cheap value that changes with the file. A full hash would take as long as resizing."""
    try:
        return f"{file_stamp(source)} {sampled_hash(source)}"
    except (OSError, CandleError):
        return None


def _check_earlier(folder: OutputFolder, sources: Sequence[Path], size: Size) -> None:
    """Refuse a folder that was prepared at another size, and migrate one in an old format."""
    path = folder.path / MANIFEST
    earlier = Manifest.read(path) if path.is_file() else None
    if earlier and earlier.size != size:
        raise CandleError(
            f"{folder.path} was prepared at {format_size(earlier.size)}; choose another folder"
        )
    if not folder.earlier:
        folder.migrate(lambda: unrecorded_copies(folder.path, sources))


def _copy_all(
    folder: OutputFolder, copies: Mapping[str, tuple[str, Path]], size: Size, progress: Progress
) -> dict[Path, str]:
    """Write the resized copies. Return the error message for each source that cannot be read."""

    def copy(name: str) -> tuple[Path, str | None]:
        role, source = copies[name]
        read = {"depth": read_depth, "normal": read_normals}.get(role, read_image)
        try:
            resized = to_working_size(read(source), size)
        except CandleError as error:
            return source, str(error)
        with folder.writing(name) as path:
            if read is read_image:
                write_image(path, resized if name.endswith(".png") else convert(resized, np.uint8))
            else:
                write_array(path, resized)
        return source, None

    with closing(map_ahead(copy, copies)) as outcomes:
        tracked = progress.track("resizing", outcomes, len(copies))
        return {source: problem for source, problem in tracked if problem}


def _is_usable(item: _PlannedPair, broken: dict[Path, str]) -> bool:
    """Whether a pair's files are readable and equal in size. A mismatch is added to `broken`."""
    if any(source in broken for _, _, source in item.files()):
        return False
    pair = item.pair
    own, expected = (format_size(read_header(path).size) for path in (pair.input, pair.gt))
    if own != expected:
        broken[pair.input] = f"{pair.input} is {own} but its ground truth is {expected}"
    return own == expected


def _manifest(
    usable: Sequence[_PlannedPair], data_set: DataSet, output: Path, size: Size
) -> Manifest:
    root = data_set.root.resolve()
    splits: dict[str, list[ManifestEntry]] = defaultdict(list)
    for item in usable:
        # A copy of a copy points at the original files, if they are known.
        native = item.pair.native if item.pair.is_copy else item.pair
        files = {
            role: _relative(path, data_set.root)
            for role in ROLE_FOLDERS
            if (path := getattr(native, role, None))
        }
        entry = ManifestEntry(
            **item.copies.model_dump(),
            name=item.pair.name,
            scene=item.pair.scene,
            origin=origin_of(item.pair),
            native=PairFiles(**files) if native else None,
            is_derived=bool(native and native.origin),
        )
        splits[item.split].append(entry)
    is_near = root.anchor == output.resolve().anchor  # Windows has no path between drives.
    nearby = [Path(os.path.relpath(root, output.resolve())).as_posix()] if is_near else []
    return Manifest(
        size=size, synthetic=data_set.synthetic, source=(str(root), *nearby), splits=splits
    )


def _as_written(manifest: Manifest, folder: OutputFolder) -> dict[str, list[Pair]]:
    """The prepared pairs, at the paths that their images have before the run finishes."""
    return {
        split: [
            Pair(
                e.name, e.scene, folder.location(e.input), folder.location(e.truth), origin=e.origin
            )
            for e in entries
        ]
        for split, entries in manifest.splits.items()
    }


def _relative(path: Path, root: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()


def _write_pair_list(folder: OutputFolder, manifest: Manifest) -> None:
    rows = [
        ((entry.native or entry).input, (entry.native or entry).truth, entry.scene, split)
        for split, entries in manifest.splits.items()
        for entry in entries
    ]
    with folder.writing(PAIR_LIST) as path:
        write_csv(path, ("input", "gt", "scene", "split"), rows)


def _write_manifest(folder: OutputFolder, manifest: Manifest, markers: set[str]) -> None:
    for name in markers:
        with folder.writing(name) as path:
            write_text(path, to_json({"format_version": 1, "command": "prepare", "settings": {}}))
    with folder.writing(MANIFEST) as path:
        manifest.write(path)
