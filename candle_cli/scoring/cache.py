"""Runs a model on every pair for `candle evaluate`, and caches each pair's values on disk."""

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
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.io import read_image
from candle_cli.metrics.perceptual import find_metric_weights
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.user_code import (
    candle_source_hash,
    code_hashes,
    is_reference,
    split_reference,
)
from candle_cli.scoring.masks import read_mask
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.storage.files import atomic_write, cache_folder
from candle_cli.storage.hashing import joined_hashes, json_hash

RestorePair = Callable[[Pair, Image], tuple[Image, float]]
"""Takes a pair and its decoded input. Returns the result, and the seconds that it took."""

_NETWORKS = {"lpips": "alexnet", "fid": "inception"}
_SECONDS = "seconds per image"


@dataclass(frozen=True)
class TimedScores:
    scores: Scores
    seconds_per_image: float | None
    """The median, so that the GPU's warm-up does not count against the first candidate."""
    reused: int
    """The number of pairs whose values came from the cache."""


class CachingScorer:
    """`metric_keys` comes from `metric_cache_keys`. Without `reuse`, the cache is only written."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        masks: Sequence[ImageFile] | None,
        scorer: Scorer,
        metric_keys: dict[str, str],
        *,
        reuse: bool,
        progress: Progress,
    ) -> None:
        self._pairs, self._scorer, self._metric_keys = pairs, scorer, metric_keys
        self._masks, self._reuse, self._progress = masks, reuse, progress
        hash_of = cache(joined_hashes)  # Many inputs share one ground truth image.

        def hashes(index: int) -> list[object]:
            pair, mask = pairs[index], masks[index].path if masks else None
            return [*map(hash_of, (pair.input, pair.gt, pair.depth, pair.normal, mask))]

        contents = map_ahead(hashes, range(len(pairs)))
        self._pair_keys = [
            _cache_key(each) for each in progress.track("hashing", contents, len(pairs))
        ]

    def score(self, title: str, identity: object, load: Callable[[], RestorePair]) -> TimedScores:
        """Score one model with one choice of settings.

        `identity` is the cache key, and must hold everything that affects the results. `load`
        builds the model, and is called only if some pair is not in the cache.
        """
        folder = cache_folder() / "evaluations" / _cache_key([candle_source_hash(), identity])
        paths = [folder / f"{key}.npz" for key in self._pair_keys]
        rows = [_read_cached(path) if self._reuse else {} for path in paths]
        wanted = {_SECONDS, *self._metric_keys.values()}
        new = [index for index, row in enumerate(rows) if not wanted <= row.keys()]
        if new:
            restore = load()
            with closing(map_ahead(self._decode, new, 2)) as decoded:
                tracked = self._progress.track(title, decoded, len(new))
                for (image, gt, mask), index in zip(tracked, new, strict=True):
                    result, rows[index][_SECONDS] = restore(self._pairs[index], image)
                    values = self._scorer.measure(result, gt, mask)
                    rows[index] |= {key: values[name] for name, key in self._metric_keys.items()}
                    with atomic_write(paths[index]) as partial, partial.open("wb") as file:
                        np.savez(file, **rows[index])
        by_name = [{name: row[key] for name, key in self._metric_keys.items()} for row in rows]
        seconds = statistics.median(row[_SECONDS] for row in rows)
        return TimedScores(self._scorer.summarise(by_name), seconds, len(rows) - len(new))

    def _decode(self, index: int) -> tuple[Image, Image, Image | None]:
        pair, mask = self._pairs[index], read_mask(self._masks[index]) if self._masks else None
        return read_image(pair.input), read_image(pair.gt), mask


def metric_cache_keys(scorer: Scorer, names: Sequence[str], weights: Path | None) -> dict[str, str]:
    """For each metric, a hash of its protocol, weights and code. Call `scorer.load` first."""
    references = [name for name in names if is_reference(name)]
    code = code_hashes(references)
    keys = {}
    for name in scorer.metrics.keys() - scorer.omitted.keys():
        network = find_metric_weights(_NETWORKS[name], weights) if name in _NETWORKS else None
        defined_by = [each for each in references if name.endswith(split_reference(each)[1])]
        definition = [joined_hashes(network), defined_by, defined_by and code]
        keys[name] = _cache_key([name, repr(scorer.protocol), *definition])
    return keys


def _cache_key(value: object) -> str:
    return json_hash(value)[:32]


def _read_cached(path: Path) -> dict[str, Any]:
    """The values of one pair. A missing or damaged file gives an empty dict."""
    try:
        with path.open("rb") as file, np.load(file) as stored:
            return {key: value if value.ndim else float(value) for key, value in stored.items()}
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        return {}
