"""The one check of which scored or held-out images have been trained on.

Images are compared by their *origin*: the hash of the ground truth file, before any resizing or
relighting. A checkpoint lists the origins of all the pairs that its weights were trained on.
"""

import io
import json
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from safetensors import SafetensorError, safe_open

from candle_cli.data.dataset import recorded_origins
from candle_cli.data.pairs import Pair, origin_of
from candle_cli.errors import name_some
from candle_cli.imaging.files import ImageFile
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.hashing import content_hash, sampled_hash, sampled_hash_of_stream
from candle_cli.storage.records import Provenance, RunRecord

_STORED_DIGITS = 12


def origins_of(pairs: Iterable[Pair]) -> frozenset[str]:
    """The origins of training pairs, as a checkpoint's `trained_on` stores them."""
    by_gt = {pair.gt: pair for pair in pairs}
    return frozenset(origin_of(pair)[:_STORED_DIGITS] for pair in by_gt.values())


def note_seen(
    who: str,
    trained_on: Collection[str],
    images: Sequence[Pair | ImageFile],
    progress: Progress = SILENT,
    *,
    role: str = "scored",
) -> int:
    """Warn about the images whose origin is in `trained_on`, and return their number.

    `images` are pairs, or ground truth files. `who` names the weights, and `role` says what the
    images are used for.
    """
    if seen := _seen(trained_on, images):
        progress.notice(
            f"{who} has trained on the ground truth of {len(seen)} of the {len(images)} {role} "
            f"images, so its scores are too good: {name_some(dict.fromkeys(seen), 3)}"
        )
    return len(seen)


def overlap_note(training: Iterable[Pair], tests: Sequence[Pair], what: str) -> str | None:
    """A warning about test pairs whose ground truth is also in the training data, or None.

    Nothing is left out, so that scores on a benchmark stay comparable with the published ones.
    """
    if not (tests and (seen := _seen(origins_of(training), tests))):
        return None
    return (
        f"{len(seen)} of the {len(tests)} {what} have a ground truth that is also in the training "
        f"data: {name_some(seen, 3)}. The splits stay as they are, so test scores will be too good"
    )


def are_one_data_set(trained_on: Iterable[Collection[str]]) -> bool:
    """Whether one of these sets of origins holds all the others.

    If not, two real data sets were used, and at most one of them is the challenge's own.
    """
    sets = [frozenset(origins) for origins in trained_on]
    return not sets or max(map(len, sets)) == len(frozenset().union(*sets))


def mixed_data(trained_on: Iterable[Collection[str]]) -> Provenance:
    """What combining models adds to their provenance: with two data sets, the user must say."""
    return Provenance(extra_data=False if are_one_data_set(trained_on) else None)


def _seen(trained_on: Collection[str], images: Sequence[Pair | ImageFile]) -> list[str]:
    """The names of the images whose origin is in `trained_on`."""
    if not (known := frozenset(trained_on)):
        return []
    origins = zip(images, _origins(images), strict=True)
    return [str(image.name) for image, origin in origins if origin[:_STORED_DIGITS] in known]


def _origins(images: Sequence[Pair | ImageFile]) -> list[str]:
    files = [image.path for image in images if isinstance(image, ImageFile)]
    recorded = dict(zip(files, recorded_origins(files), strict=True))

    def origin(image: Pair | ImageFile) -> str:
        if isinstance(image, Pair):
            return origin_of(image)
        if image.path.is_file():
            return recorded[image.path] or sampled_hash(image.path)
        return sampled_hash_of_stream(io.BytesIO(image.data()))  # It is in a zip.

    return list(map(origin, images))


def trained_on_by(runs: Iterable[RunRecord | None]) -> frozenset[str]:
    """The origins that the weights behind some results, or an ensemble's members, trained on.

    A checkpoint that has been moved or changed since it made the results adds nothing.
    """
    origins: set[str] = set()
    for run in filter(None, runs):
        origins |= trained_on_by(run.members)
        path = Path(run.weights_path or "")
        if path.is_file() and content_hash(path) == run.weights_sha256:
            # Only the header is read, without torch. Other projects' weights have no such entry.
            with suppress(SafetensorError, KeyError), safe_open(path, "numpy") as file:
                origins.update(
                    json.loads((file.metadata() or {})["candle"])["training"]["trained_on"]
                )
    return frozenset(origins)
