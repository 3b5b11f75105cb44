import hashlib
import sqlite3
from contextlib import closing
from pathlib import Path

from candle_cli.retrieval.embed import EmbeddingCache


def test_hashing_leaves_the_cache_free_for_another_job_and_is_remembered(monkeypatch):
    monkeypatch.setenv("CANDLE_CACHE", "cache")
    image, expected = Path("a.png"), hashlib.sha256(b"pixels").hexdigest()
    image.write_bytes(b"pixels")
    with closing(EmbeddingCache()) as cache:
        assert cache.hash_of(image) == expected
        with closing(sqlite3.connect("cache/embeddings-1.sqlite", timeout=0)) as other_job:
            other_job.execute("BEGIN EXCLUSIVE")  # This raises if the database is locked.
    monkeypatch.delattr("candle_cli.retrieval.embed.file_hash")
    with closing(EmbeddingCache()) as cache:
        assert cache.hash_of(image) == expected
