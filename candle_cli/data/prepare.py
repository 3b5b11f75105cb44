"""`candle prepare`: write a resized copy of a data set, split by scene, that is quick to read."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from candle_cli.data.copy_names import Copies, name_copies
from candle_cli.data.dataset import DataSet, Finder, find_data_set
from candle_cli.data.explicit import PairList
from candle_cli.data.guess.vocabulary import SPLITS
from candle_cli.data.manifest import (
    MANIFEST,
    PAIR_LIST,
    SYNTHETIC_MARKER,
    Manifest,
    ManifestEntry,
    Marker,
    PairFiles,
)
from candle_cli.data.maps import read_depth, read_normals
from candle_cli.data.pairs import Pair, held_out_count, origin_of
from candle_cli.data.review import find_misaligned, review_pairs
from candle_cli.doubts import is_allowed, overridden, refuse
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import convert, to_working_size
from candle_cli.imaging.reading import read_header, read_image
from candle_cli.imaging.sizes import Size, format_size
from candle_cli.imaging.writing import write_image
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import real_path, write_array, write_csv
from candle_cli.storage.hashing import file_hash, file_stamp, sampled_hash
from candle_cli.storage.migrations import unrecorded_copies
from candle_cli.storage.output_folder import OutputFolder, lock_folder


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
    copies: Copies

    def files(self) -> Iterator[tuple[str, str, Path]]:
        """Each copy's name, role and source."""
        for role, name in self.copies.items():
            yield name, role, getattr(self.pair, role)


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
    if not 0 < fraction < 1:
        raise CandleError(f"the validation share must lie between 0 and 1, and is {fraction}")
    earlier = Manifest.read(output / MANIFEST) if (output / MANIFEST).is_file() else None
    if earlier and earlier.size != size:
        raise CandleError(
            f"{output} was prepared at {format_size(earlier.size)}; choose another folder"
        )
    data_set = find_data_set(root, progress, finder)
    splits = _split(data_set, fraction, None if isinstance(finder, PairList) else earlier, progress)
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
        folder.adopt(unrecorded_copies(output, originals))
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
        is_reviewed = isinstance(finder, PairList) and finder.is_reviewed()
        left_out, notes = _misaligned(usable, folder, progress, is_reviewed=is_reviewed)
        dropped = {item.pair.input for item, _ in left_out}
        usable = [item for item in usable if item.pair.input not in dropped]
        if not usable:
            problems = name_some([*broken.values(), *notes], 3)
            raise CandleError(f"no pair in {root} can be used: {problems}")
        used = {name for item in usable for name, _, _ in item.files()}
        for name in sources.keys() - used:
            folder.remove(name)

        kept = {split: [item.pair for item in usable if item.split == split] for split in splits}
        for note in (notes := notes + review_pairs(kept, size)):
            progress.notice(note)
        manifest = _manifest(usable, data_set, output, size, fraction)
        if not keep:
            _write_pair_list(folder, manifest, left_out, data_set.root)
        for name in markers:
            with folder.writing(name) as path:
                Marker(command="prepare").write(path)
        with folder.writing(MANIFEST) as path:
            manifest.write(path)
        folder.finish()
    reused = len(sources) - len(stale)
    notes = data_set.notes + notes
    return Prepared(manifest, data_set.orphans, list(broken.values()), reused, notes)


def _split(
    data_set: DataSet, fraction: float, earlier: Manifest | None, progress: Progress
) -> dict[str, list[Pair]]:
    """The data set's own splits, with scenes held out for validation if it has no such split."""
    splits = dict(data_set.splits)
    if not splits:
        raise CandleError(f"{data_set.root} has no pairs in a split called train, val or test")
    if "train" in splits and "val" not in splits:
        kept = earlier and _split_as_before(data_set, fraction, earlier)
        splits["train"], splits["val"] = kept or data_set.for_training(fraction, progress)
    return {split: splits[split] for split in SPLITS if splits.get(split)}


def _split_as_before(
    data_set: DataSet, fraction: float, earlier: Manifest
) -> tuple[list[Pair], list[Pair]] | None:
    """Keep each pair on the side that it had. None if another share is asked for now."""
    sides = {split: earlier.splits.get(split, []) for split in ("train", "val")}
    trained, held_out = (len({entry.scene for entry in side}) for side in sides.values())
    # Before version 3 the share was not stored, but the number of held-out scenes shows it.
    fits = held_out == held_out_count(trained + held_out, fraction)
    if not (earlier.validation_share == fraction if earlier.validation_share else fits):
        return None
    pairs = data_set.splits["train"]
    by_name = {entry.name: split for split, side in sides.items() for entry in side}
    # A new pair goes where its scene is, and a new scene where a new split would put it.
    by_scene = {pair.scene: "val" for pair in data_set.for_training(fraction)[1]}
    by_scene |= {pair.scene: by_name[pair.name] for pair in pairs if pair.name in by_name}
    found: dict[str, list[Pair]] = {"train": [], "val": []}
    for pair in pairs:
        found[by_name.get(pair.name) or by_scene.get(pair.scene, "train")].append(pair)
    return (found["train"], found["val"]) if all(found.values()) else None


def _stamp(source: Path) -> str | None:
    """A cheap value that changes with the file. A full hash would take as long as resizing."""
    try:
        return f"{file_stamp(source)} {sampled_hash(source)}"
    except (OSError, CandleError):
        return None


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


def _misaligned(
    items: Sequence[_PlannedPair], folder: OutputFolder, progress: Progress, *, is_reviewed: bool
) -> tuple[list[tuple[_PlannedPair, str]], list[str]]:
    """The pairs to leave out, each with its fault, and the notes about them.

    Those are flipped pairs, pairs of two scenes, and shifted training pairs.
    """
    copies = [[folder.location(item.copies[role]) for role in ("input", "gt")] for item in items]
    found = find_misaligned(copies, [item.pair.input for item in items], progress)
    left_out: list[tuple[_PlannedPair, str]] = []
    staying: list[tuple[_PlannedPair, str]] = []
    for item, how in zip(items, found, strict=True):
        if not how:
            continue
        # A benchmark's scores include its shifted pairs, so a held-out split keeps them.
        is_kept = is_reviewed or (item.split != "train" and "shift" in how)
        if not is_kept and (is_kept := is_allowed("misaligned")):
            refuse("misaligned", f"{item.pair.input}: {how}")  # This records the override.
        (staying if is_kept else left_out).append((item, how))

    def named(pairs: Sequence[tuple[_PlannedPair, str]]) -> str:
        names = name_some((f"{item.pair.input} ({how})" for item, how in pairs), 20)
        return f"{counted(len(pairs), 'misaligned pair')}: {names}"

    remedy = (
        f"To keep one, clear its cell under left_out in {PAIR_LIST}, and give that file to "
        "--pairs. To keep all, add --allow misaligned"
    )
    notes = [f"left out {named(left_out)}. {remedy}"] if left_out else []
    return left_out, notes + ([f"kept {named(staying)}"] if staying else [])


def _manifest(
    usable: Sequence[_PlannedPair], data_set: DataSet, output: Path, size: Size, fraction: float
) -> Manifest:
    root = data_set.root.resolve()
    splits: dict[str, list[ManifestEntry]] = defaultdict(list)
    for item in usable:
        pair, copies = item.pair, dict(item.copies)
        # A copy of a copy points at the original files, if they are known.
        native = pair.native if pair.is_copy else pair
        entry = ManifestEntry(
            truth=copies.pop("gt"),
            **copies,  # type: ignore[arg-type]
            name=pair.name,
            scene=pair.scene,
            origin=origin_of(pair),
            input_origin=pair.input_origin or sampled_hash(pair.input),
            native=PairFiles.of(native, data_set.root) if native else None,
            is_derived=bool(native and native.origin),
        )
        splits[item.split].append(entry)
    is_near = root.anchor == output.resolve().anchor  # Windows has no path between drives.
    nearby = [Path(os.path.relpath(root, output.resolve())).as_posix()] if is_near else []
    return Manifest(
        size=size,
        validation_share=fraction,
        allowed=tuple(sorted({*data_set.allowed, *overridden()})),
        synthetic=data_set.synthetic,
        source=(str(root), *nearby),
        splits=splits,
    )


def _write_pair_list(
    folder: OutputFolder,
    manifest: Manifest,
    left_out: Sequence[tuple[_PlannedPair, str]],
    root: Path,
) -> None:
    """The pairs that were left out come first, with the reason in a further column."""
    rows = [
        (PairFiles.of(item.pair.native or item.pair, root), item.pair.scene, item.split, how)
        for item, how in left_out
    ]
    for split, entries in manifest.splits.items():
        rows += ((entry.native or entry, entry.scene, split, "") for entry in entries)
    header = ("input", "gt", "scene", "split", *["left_out"] * bool(left_out))
    with folder.writing(PAIR_LIST) as path:
        write_csv(
            path,
            header,
            [(files.input, files.truth, *rest)[: len(header)] for files, *rest in rows],
        )
