"""Scoring one way of restoring on every pair. Each pair's values are kept for the next run."""

import hashlib
import json
import statistics
import zipfile
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from candle_cli.data.pairs import Pair
from candle_cli.imaging.images import Image, read_image
from candle_cli.metrics.networks import find_weights
from candle_cli.runtime.code_files import CodeFiles
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.user_code import is_reference, split_reference
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.storage.files import cache_folder, fingerprint, replacing
from candle_cli.version import __version__

Restore = Callable[[Pair, Image], tuple[Image, float]]
"""From a pair and its input to the result, and the seconds that it took."""

_NETWORKS = {"lpips": "alexnet", "fid": "inception"}
_SECONDS = "seconds per image"


@dataclass(frozen=True)
class Measured:
    scores: Scores
    seconds_per_image: float
    """The median, so that the candidate that runs first does not pay for the device's start."""
    reused: int
    """How many pairs' values came from the cache."""


class Measurer:
    def __init__(
        self,
        pairs: Sequence[Pair],
        scorer: Scorer,
        metric_keys: dict[str, str],
        *,
        reuse: bool,
        progress: Progress,
    ) -> None:
        self._pairs, self._scorer, self._metric_keys = pairs, scorer, metric_keys
        self._reuse, self._progress = reuse, progress
        of_file = cache(fingerprint)  # Many inputs share a truth.
        contents = map_ahead(
            lambda pair: [*map(of_file, (pair.input, pair.gt, pair.depth, pair.normal))], pairs
        )
        self._pair_keys = [_key(each) for each in progress.track("hashing", contents, len(pairs))]

    def measure(self, title: str, identity: object, load: Callable[[], Restore]) -> Measured:
        """`identity` is all that decides the results. `load` runs only if some pair is new."""
        folder = cache_folder() / "evaluations" / _key([__version__, identity])
        paths = [folder / f"{key}.npz" for key in self._pair_keys]
        rows = [_read(path) if self._reuse else {} for path in paths]
        wanted = {_SECONDS, *self._metric_keys.values()}
        new = [index for index, row in enumerate(rows) if not wanted <= row.keys()]
        if new:
            restore = load()
            with closing(map_ahead(_decode, (self._pairs[index] for index in new), 2)) as decoded:
                tracked = self._progress.track(title, decoded, len(new))
                for (image, gt), index in zip(tracked, new, strict=True):
                    result, rows[index][_SECONDS] = restore(self._pairs[index], image)
                    values = self._scorer.measure(result, gt)
                    rows[index] |= {key: values[name] for name, key in self._metric_keys.items()}
                    with replacing(paths[index]) as partial, partial.open("wb") as file:
                        np.savez(file, **rows[index])
        by_name = [{name: row[key] for name, key in self._metric_keys.items()} for row in rows]
        seconds = statistics.median(row[_SECONDS] for row in rows)
        return Measured(self._scorer.summarise(by_name), seconds, len(rows) - len(new))


def metric_keys(scorer: Scorer, names: Sequence[str], weights: Path | None) -> dict[str, str]:
    """For each metric of a loaded scorer, a key of all that decides its values."""
    own = [name for name in names if is_reference(name)]
    code = CodeFiles.of(split_reference(name)[0] for name in own).hashes()
    keys = {}
    for name in scorer.metrics.keys() - scorer.omitted.keys():
        network = find_weights(_NETWORKS[name], weights) if name in _NETWORKS else None
        its_own = [each for each in own if name.endswith(split_reference(each)[1])]
        parts = [name, repr(scorer.protocol), fingerprint(network), its_own, its_own and code]
        keys[name] = _key(parts)
    return keys


def _key(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def _decode(pair: Pair) -> tuple[Image, Image]:
    return read_image(pair.input), read_image(pair.gt)


def _read(path: Path) -> dict[str, Any]:
    """Nothing, if the file is absent or damaged."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return {key: value if value.ndim else float(value) for key, value in stored.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return {}
