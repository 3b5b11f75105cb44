"""Writing single files: atomically, and never over a file that is not the command's own."""

import os
from pathlib import Path

import pytest

from candle_cli.errors import CandleError
from candle_cli.storage import files
from candle_cli.storage.files import WriteError, atomic_write, write_text
from candle_cli.storage.output_file import check_output_file, starts_with

FILE = Path("out/a.csv")


def test_two_writers_of_one_file_do_not_collide():
    with atomic_write(FILE) as first:
        first.write_text("first")
        write_text(FILE, "second")
    assert FILE.read_text() == "first"
    assert os.listdir("out") == ["a.csv"]


def test_a_new_file_is_on_disk_before_it_replaces_the_old_one(monkeypatch):
    write_text(FILE, "old")
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append((os.read(file, 9), FILE.read_text()))
    )
    write_text(FILE, "new")
    assert synced == [(b"new", "old")]


@pytest.mark.parametrize(("refusals", "content"), [(2, "new"), (3, "old")])
def test_a_file_that_is_open_on_windows_is_waited_for(monkeypatch, refusals, content):
    write_text(FILE, "old")
    errors, replace = [PermissionError()] * refusals, Path.replace

    def replace_unless_open(new, path):
        if errors:
            raise errors.pop()
        return replace(new, path)

    monkeypatch.setattr(files, "_RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(Path, "replace", replace_unless_open)
    if content == "old":
        with pytest.raises(WriteError):
            write_text(FILE, "new")
    else:
        write_text(FILE, "new")
    assert FILE.read_text() == content


def test_only_an_own_or_empty_file_may_be_replaced():
    def check(**options):
        check_output_file(FILE, "score", starts_with(rb"name,"), **options)

    for text in ("", "name,psnr"):
        write_text(FILE, text)
        check()
    write_text(FILE, "my notes\nname,")
    with pytest.raises(CandleError, match="not an earlier output of candle score"):
        check()
    check(overwrite=True)
    with pytest.raises(CandleError, match="is a folder"):
        check_output_file(FILE.parent, "score", starts_with(b""), overwrite=True)


def test_what_a_killed_writer_left_is_removed():
    unfinished = [atomic_write(path) for path in (FILE, FILE.with_name("b.csv"))]
    own, other = (writer.__enter__() for writer in unfinished)
    own.touch()
    other.touch()
    check_output_file(FILE, "score", starts_with(b""))
    assert os.listdir("out") == [other.name]
