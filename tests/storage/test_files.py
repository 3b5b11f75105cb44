"""Writing single files: atomically, and never over a file that is not the command's own."""

import os
from pathlib import Path

import pytest

from candle_cli.errors import CandleError
from candle_cli.storage import files
from candle_cli.storage.files import WriteError, atomic_write, write_text
from candle_cli.storage.output_file import OutputFile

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


def test_only_an_own_unedited_or_empty_file_is_replaced():
    write_text(FILE, "")
    for text in ("first", "second"):
        OutputFile.claim(FILE, "score").write(text)
    with pytest.raises(CandleError, match="not an earlier output of candle figure"):
        OutputFile.claim(FILE, "figure")
    write_text(FILE, "second, and my notes")
    with pytest.raises(CandleError, match="--overwrite"):
        OutputFile.claim(FILE, "score")
    OutputFile.claim(FILE, "score", overwrite=True).write("third")
    assert FILE.read_text() == "third"
    with pytest.raises(CandleError, match="is a folder"):
        OutputFile.claim(FILE.parent, "score", overwrite=True)
    with pytest.raises(CandleError, match="never replaced"):
        OutputFile.claim(FILE, "score", overwrite=True, inputs=[FILE.absolute()])


def test_a_claim_changes_nothing_and_an_edit_during_the_work_is_kept():
    table = OutputFile.claim(FILE, "score")
    assert os.listdir() == []
    write_text(FILE, "my notes")
    with pytest.raises(CandleError, match="--overwrite"):
        table.write("scores")
    assert (os.listdir("out"), FILE.read_text()) == ([FILE.name], "my notes")


def test_what_a_killed_writer_left_is_removed():
    unfinished = [atomic_write(path) for path in (FILE, FILE.with_name("b.csv"))]
    own, other = (writer.__enter__() for writer in unfinished)
    own.touch()
    other.touch()
    OutputFile.claim(FILE, "score").write("scores")
    assert list(Path("out").glob("*.partial")) == [other]
