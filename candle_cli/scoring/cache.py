"""The values of each scored image, kept on disk so that `candle evaluate` computes them once."""

import json
import zipfile
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from candle_cli.imaging.files import ImageFile
from candle_cli.runtime.user_code import candle_source_hash
from candle_cli.scoring.masks import Mask
from candle_cli.scoring.scorer import Scorer
from candle_cli.storage.files import atomic_write, cache_folder
from candle_cli.storage.hashing import json_hash, text_hash
from candle_cli.storage.records import ImageRecord, any_edited

Measurement = tuple[dict[str, Any], ImageRecord]
"""The values of one result by metric, and how that result was made."""


class ScoreCache:
    """Without `reuse`, the cache is only written."""

    def __init__(self, scorer: Scorer, *, reuse: bool) -> None:
        self._scorer, self._reuse = scorer, reuse
        self._hash = cache(lambda file: text_hash(file.data()))

    @cached_property
    def _keys(self) -> dict[str, str]:
        protocol, metrics = repr(self._scorer.protocol), self._scorer.metrics.items()
        return {name: json_hash([name, protocol, each.definition()])[:32] for name, each in metrics}

    def path(self, identity: object, file: ImageFile, gt: ImageFile, mask: Mask | None) -> Path:
        """`identity` must hold everything else that affects the result."""
        masked = mask and [self._hash(mask.file), mask.white]
        key = json_hash([candle_source_hash(), identity, self._hash(file), self._hash(gt), masked])
        return cache_folder() / "evaluations" / key[:2] / f"{key[2:32]}.npz"

    def read(self, path: Path) -> Measurement | None:
        """None if the file is missing or damaged, lacks a metric, or is out of date."""
        if not self._reuse:
            return None
        try:
            with path.open("rb") as file, np.load(file) as stored:
                arrays = {name: stored[key] for name, key in self._keys.items()}
                made = ImageRecord.model_validate(json.loads(str(stored["made"])))
            if any_edited(made.data_files):
                return None
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
            return None
        return {name: array if array.ndim else float(array) for name, array in arrays.items()}, made

    def write(self, path: Path, values: dict[str, Any], made: ImageRecord) -> None:
        arrays = {key: values[name] for name, key in self._keys.items()}
        with atomic_write(path) as partial, partial.open("wb") as file:
            np.savez(file, made=json.dumps(made.model_dump()), **arrays)
