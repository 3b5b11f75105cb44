"""Embeddings on disk, keyed by the image's content and by the encoder."""

import os
import sqlite3
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from candle_cli.data.pairs import file_fingerprint
from candle_cli.errors import CandleError
from candle_cli.storage.files import cache_folder, file_hash, file_stamp

Vector = NDArray[np.float32]


class EmbeddingCache:
    def __init__(self) -> None:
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

    def content_hash(self, path: Path) -> str:
        """Remembered while the file is unchanged: hashing CL3AN means reading 150 GB."""
        name, stamp = os.fsencode(path.absolute()), f"{file_stamp(path)}:{file_fingerprint(path)}"
        known = self._database.execute(
            "SELECT hash FROM hashes WHERE path=? AND stamp=?", (name, stamp)
        ).fetchone()
        if known:
            return str(known[0])
        digest = file_hash(path)
        self._database.execute("REPLACE INTO hashes VALUES (?, ?, ?)", (name, stamp, digest))
        return digest

    def get(self, key: str) -> Vector | None:
        row = self._database.execute("SELECT vector FROM vectors WHERE key=?", (key,)).fetchone()
        return np.frombuffer(row[0], np.float32) if row else None

    def put(self, vectors: dict[str, Vector]) -> None:
        rows = ((key, vector.tobytes()) for key, vector in vectors.items())
        with self._database:
            self._database.executemany("REPLACE INTO vectors VALUES (?, ?)", rows)

    def close(self) -> None:
        self._database.commit()
        self._database.close()
