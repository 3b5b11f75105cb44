"""The one check of which scored or held-out images have been trained on.

Images are compared by their *origin*: the hash of the ground truth file, before any resizing or
relighting. A checkpoint lists the origins of all the pairs that its weights were trained on.

Some benchmarks, such as SRD, have the same ground truths in their training and test splits. Every
published score includes that *overlap*, so it is marked. Any other trained-on image is a *leak*.
"""

import io
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from candle_cli.data.dataset import recorded_origins
from candle_cli.data.guess.names import split_of
from candle_cli.data.pairs import Pair, content_keys, origin_of
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.reading import IMAGE_SUFFIXES
from candle_cli.storage.files import find_files
from candle_cli.storage.hashing import SHORT_DIGITS, sampled_hash, sampled_hash_of_stream
from candle_cli.storage.records import Provenance

_SPLIT_DEPTH = 3
"""How many folders above an image its split's folder may be, as in `test/gt/hall/1.png`."""


class Leakage(NamedTuple):
    """The indices of the images whose ground truth was trained on."""

    leaked: frozenset[int] = frozenset()
    overlap: frozenset[int] = frozenset()
    """Test images whose ground truth is in their own benchmark's training split too."""


def find_leakage(
    trained_on: Collection[str],
    images: Sequence[Pair | ImageFile],
    test_overlap: Collection[str] = (),
) -> Leakage:
    """Check pairs, or ground truth files, against the lists of hashes that a checkpoint stores."""
    if not (seen := find_seen(trained_on, images)):
        return Leakage()
    gts = [image.gt if isinstance(image, Pair) else image.path for image in images]
    unexplained = set(seen.values())
    if not _split_folders(gts, "train", "val"):
        unexplained -= set(test_overlap)
    if unexplained:
        unexplained -= _origins_beside(_split_folders(gts, "test"), "train", "val")
    # One image that the benchmark does not explain shows that the test split itself was trained on.
    return Leakage(leaked=frozenset(seen)) if unexplained else Leakage(overlap=frozenset(seen))


def find_seen(origins: Collection[str], images: Sequence[Pair | ImageFile]) -> dict[int, str]:
    """The origin of each image that has one of `origins`, by the image's index."""
    known = frozenset(origins)
    return {n: each for n, each in enumerate(_origins(images) if known else ()) if each in known}


def origins_tested_beside(pairs: Sequence[Pair]) -> frozenset[str]:
    """The origins in the test folder that lies beside the folder of these training pairs."""
    folders = _split_folders([pair.gt for pair in pairs], "train", "val")
    return frozenset(_origins_beside(folders, "test"))


def inputs_of(pairs: Iterable[Pair]) -> frozenset[str]:
    """The hashes of training inputs, and of their originals, as `trained_inputs` stores them."""
    hashes = (each for pair in pairs for each in (sampled_hash(pair.input), pair.input_origin))
    return frozenset(each[:SHORT_DIGITS] for each in hashes if each)


def _split_folders(files: Iterable[Path], *splits: str) -> set[Path]:
    """The folders above the files that are named as one of `splits`. The nearest name decides."""
    found: set[Path] = set()
    for parent in {file.absolute().parent for file in files}:
        above = (parent, *parent.parents)[:_SPLIT_DEPTH]
        named = [(folder, split) for folder in above if (split := _split_of(folder))]
        if named and named[0][1] in splits:
            found.update(folder for folder, split in named if split in splits and folder.is_dir())
    return found


def _split_of(folder: Path) -> str | None:
    return split_of(folder.name, loosely=True)


def _origins_beside(folders: Collection[Path], *splits: str) -> set[str]:
    """The origins of the images in those siblings of `folders` that are named as `splits`."""
    siblings = {each for folder in folders for each in folder.parent.iterdir() if each.is_dir()}
    chosen = (sibling for sibling in siblings if _split_of(sibling) in splits)
    files = [file for folder in chosen for file in find_files(folder, IMAGE_SUFFIXES)]
    origins = zip(recorded_origins(files), content_keys(files), strict=True)
    return {(recorded or own)[:SHORT_DIGITS] for recorded, own in origins}


def origins_of(pairs: Iterable[Pair]) -> frozenset[str]:
    """The origins of training pairs, as a checkpoint's `trained_on` stores them."""
    by_gt = {pair.gt: pair for pair in pairs}
    return frozenset(origin_of(pair)[:SHORT_DIGITS] for pair in by_gt.values())


def count_shared(known: Iterable[Pair], pairs: Sequence[Pair]) -> int:
    """How many of `pairs` have a ground truth that one of `known` has too."""
    return len(find_seen(origins_of(known), pairs)) if pairs else 0


def are_one_data_set(trained_on: Iterable[Collection[str]]) -> bool:
    """Whether one of these sets of origins holds all the others.

    If not, two real data sets were used, and at most one of them is the challenge's own.
    """
    sets = [frozenset(origins) for origins in trained_on]
    return not sets or max(map(len, sets)) == len(frozenset().union(*sets))


def mixed_data(trained_on: Iterable[Collection[str]]) -> Provenance:
    """What combining models adds to their provenance: with two data sets, the user must say."""
    return Provenance(extra_data=False if are_one_data_set(trained_on) else None)


def _origins(images: Sequence[Pair | ImageFile]) -> list[str]:
    files = [image.path for image in images if isinstance(image, ImageFile)]
    recorded = dict(zip(files, recorded_origins(files), strict=True))

    def origin(image: Pair | ImageFile) -> str:
        if isinstance(image, Pair):
            return origin_of(image)
        if image.path.is_file():
            return recorded[image.path] or sampled_hash(image.path)
        return sampled_hash_of_stream(io.BytesIO(image.data()))  # It is in a zip.

    return [origin(image)[:SHORT_DIGITS] for image in images]
