"""Embedding images as unit vectors (DINO's class token, or CLIP's embedding), with a cache."""

import os
import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray

from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import pooled_features
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, resize
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.tensors import CPU, to_tensor
from candle_cli.imaging.tiling import strips
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import cache_folder
from candle_cli.storage.hashing import content_hash, file_hash, file_stamp, sampled_hash

SIDE = 224
_BATCH = 16

Vector = NDArray[np.float32]


class EmbeddingCache:
    """Embeddings on disk, keyed by the encoder and by the content of the image.

    Several jobs may share it, so only `put` writes, and it holds SQLite's lock for a moment.
    """

    def __init__(self) -> None:
        self._new_hashes: dict[tuple[bytes, str], str] = {}
        path = cache_folder() / "embeddings-1.sqlite"
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(path, timeout=60)
            self._database.executescript(
                "CREATE TABLE IF NOT EXISTS hashes (path BLOB PRIMARY KEY, stamp TEXT, hash TEXT);"
                "CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector BLOB);"
            )
        except sqlite3.Error as error:
            raise CandleError(
                f"cannot use the cache {path} ({error}); delete it, or set CANDLE_CACHE"
            ) from error

    def hash_of(self, path: Path) -> str:
        """The hash is cached while the file is unchanged, because hashing CL3AN reads 150 GB."""
        name, stamp = os.fsencode(path.absolute()), f"{file_stamp(path)}:{sampled_hash(path)}"
        known = self._database.execute(
            "SELECT hash FROM hashes WHERE path=? AND stamp=?", (name, stamp)
        ).fetchone()
        if known:
            return str(known[0])
        if (name, stamp) not in self._new_hashes:
            self._new_hashes[name, stamp] = file_hash(path)
        return self._new_hashes[name, stamp]

    def get(self, key: str) -> Vector | None:
        row = self._database.execute("SELECT vector FROM vectors WHERE key=?", (key,)).fetchone()
        return np.frombuffer(row[0], np.float32) if row else None

    def put(self, vectors: dict[str, Vector]) -> None:
        """Store these vectors, and the hashes that were computed since the last call."""
        rows = [(key, vector.tobytes()) for key, vector in vectors.items()]
        hashes = [(*key, digest) for key, digest in self._new_hashes.items()]
        with self._database:
            self._database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)
            self._database.executemany("REPLACE INTO hashes VALUES (?, ?, ?)", hashes)
        self._new_hashes.clear()

    def close(self) -> None:
        self.put({})
        self._database.close()


@dataclass(frozen=True)
class Embedder:
    name: str
    file: Path

    def cache_prefix(self, cache: EmbeddingCache) -> str:
        hashed = content_hash if self.file.is_dir() else cache.hash_of
        return f"{self.name}:{hashed(self.file)}:"

    @classmethod
    def find(cls, name: str, file: Path | None = None) -> "Embedder":
        return cls(name, pretrained.find_encoder_weights(name, file))

    @classmethod
    def clip(cls, choice: str) -> "Embedder":
        """`choice` is a timm name, or a file of weights for the default CLIP."""
        is_file = Path(choice).is_file() or choice.lower().endswith(
            (".safetensors", ".pth", ".pt", ".bin")
        )
        try:
            return cls.find(pretrained.CLIP, Path(choice)) if is_file else cls.find(choice)
        except CandleError as error:
            reason = str(error).splitlines()[0].rstrip(".")
            raise CandleError(
                f"CLIP cannot be loaded: {reason}.\n"
                "Name a local file with --clip FILE, or retrieve with DINO alone: --clip none"
            ) from error


def embed(
    paths: Sequence[Path],
    embedders: Sequence[Embedder],
    cache: EmbeddingCache,
    device: torch.device = CPU,
    progress: Progress = SILENT,
) -> tuple[list[Vector], int]:
    """A paths × width matrix for each embedder, and how many images were not in the cache."""
    hashes = [cache.hash_of(path) for path in progress.track("hashing", paths, len(paths))]
    prefixes = [embedder.cache_prefix(cache) for embedder in embedders]
    files = dict(zip(hashes, paths, strict=True))
    missing = [each for each in files if any(cache.get(p + each) is None for p in prefixes)]
    networks = [pretrained.load_pretrained(e.name, e.file).to(device) for e in embedders if missing]
    # Decode each image once for all embedders. A 24 MP file takes longer to read than to embed.
    images = map_ahead(lambda digest: resize(read_image(files[digest]), (SIDE, SIDE)), missing)
    for group in strips(len(missing), _BATCH):
        batch = [next(images) for _ in missing[group]]
        for prefix, network in zip(prefixes, networks, strict=True):
            keys = (prefix + digest for digest in missing[group])
            cache.put(dict(zip(keys, _embed_batch(network, batch, device), strict=True)))
        progress.update("embedding", group.stop, len(missing))
    matrices = [np.array([cache.get(prefix + digest) for digest in hashes]) for prefix in prefixes]
    return matrices, len(missing)


@torch.inference_mode()
def _embed_batch(network: Any, images: Sequence[Image], device: torch.device) -> Vector:
    batch = torch.cat([to_tensor(image, device) for image in images])
    return F.normalize(pooled_features(network, pretrained.normalise(batch, network))).cpu().numpy()
