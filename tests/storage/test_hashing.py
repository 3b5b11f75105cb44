"""Checkpoints and records store these hashes, so the values of released versions are pinned."""

from pathlib import Path

import pytest

from candle_cli.storage import hashing

SHA256_OF_ABC = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"  # FIPS 180-2


@pytest.fixture
def folder():
    Path("files").mkdir()
    Path("files/small").write_bytes(b"abc")
    Path("files/large").write_bytes(bytes(range(251)) * 400)
    Path("files/.hidden").write_bytes(b"x")
    return Path("files")


def test_whole_hashes_are_sha256(folder):
    assert hashing.text_hash("abc") == hashing.file_hash(folder / "small") == SHA256_OF_ABC
    assert hashing.joined_hashes(folder / "small", None, folder / "absent") == f"{SHA256_OF_ABC} ?"


def test_sampled_and_folder_hashes_keep_their_released_values(folder):
    assert hashing.sampled_hash(folder / "small") == "7b0393befdc28ff2a7c5e08f"
    assert hashing.sampled_hash(folder / "large") == "232111c00bf374c8a97eb563"
    released = "576eb729e5893ea8aef61017f744b7e152ab0e61948be4ca63c59361ce8b9738"
    assert hashing.content_hash(folder) == released


def test_the_cached_hash_notices_an_edit(folder):
    assert hashing.content_hash(folder / "small") == SHA256_OF_ABC
    (folder / "small").write_bytes(b"abcd")
    assert hashing.content_hash(folder / "small") == hashing.text_hash("abcd")
