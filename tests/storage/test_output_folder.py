"""The lock, the record and the readers' check that all commands share."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from candle_cli.errors import CandleError
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import find_files, write_text
from candle_cli.storage.output_folder import lock_folder
from candle_cli.storage.records import verify_folder

OUT = Path("out")


def make(planned, settings=0, stop_at=None, command="synth", **options):
    """Write each file's source into it, and return the names that had to be made."""
    with lock_folder(OUT, command, **options) as folder:
        pending = folder.begin({"number": settings}, planned)
        for name in pending:
            with folder.writing(name) as path:
                write_text(path, f"{planned[name]}{settings}")
                if name == stop_at:
                    raise KeyboardInterrupt
        folder.finish()
    return pending


def inspect(folder=OUT):
    return verify_folder(folder, find_files(folder, {".txt"}))


def differences(folder=OUT):
    status = inspect(folder)
    return status.changed + status.added + status.removed


class Notes(list, Progress):
    notice = list.append


def visible():
    return {
        path.relative_to(OUT).as_posix(): path.read_text() for path in find_files(OUT, {".txt"})
    }


def test_a_finished_folder_is_replaced_only_by_a_complete_one():
    make({"a.txt": "a", "old/b.txt": "b"})
    planned = {"a.txt": "a", "new/c.txt": "c", "d.txt": "d"}
    with pytest.raises(KeyboardInterrupt):
        make(planned, settings=1, stop_at="d.txt")
    assert visible() == {"a.txt": "a0", "old/b.txt": "b0"}
    with pytest.raises(CandleError, match="still holds the earlier run's files"):
        inspect()

    assert make(planned, settings=1) == ["d.txt"]
    assert visible() == {"a.txt": "a1", "new/c.txt": "c1", "d.txt": "d1"}
    assert sorted(os.listdir(OUT)) == ["a.txt", "candle-run.json", "d.txt", "new"]
    assert not differences()


def test_files_staged_with_other_settings_are_not_reused():
    planned = {"a.txt": "a", "b.txt": "b"}
    make(planned)
    with pytest.raises(KeyboardInterrupt):
        make(planned, settings=1, stop_at="b.txt")
    make(planned, settings=2)
    assert visible() == {"a.txt": "a2", "b.txt": "b2"}


def test_a_workspace_replaces_the_output_only_if_its_block_succeeds():
    def build(text):
        with lock_folder(OUT, "release") as folder, folder.workspace(["deep/a.txt"]) as workspace:
            write_text(workspace / "deep/a.txt", text)
            if text == "bad":
                raise CandleError("the check failed")

    build("first")
    with pytest.raises(CandleError, match="the check failed"):
        build("bad")
    assert visible() == {"deep/a.txt": "first"}
    assert sorted(os.listdir(OUT)) == ["candle-run.json", "deep"]
    build("second")
    assert visible() == {"deep/a.txt": "second"}
    assert not differences()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_gets_a_warning(monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", refuse)
    write_text(OUT / ".candle-lock", "4242\nanother-node\n")
    assert make({"a.txt": "a"}, progress=(notes := Notes())) == ["a.txt"]
    assert ".candle-lock" in notes[0]


def test_only_what_changed_is_made_again():
    planned = {"a.txt": "a", "deep/b.txt": "b"}
    assert make(planned) == list(planned)
    assert make(planned) == []
    assert make(planned | {"a.txt": "other"}) == ["a.txt"]
    assert make(planned, settings=1) == list(planned)
    assert make(planned, settings=1, overwrite=True) == list(planned)


def test_an_earlier_run_leaves_nothing_and_others_files_stay():
    make({"a.txt": "a", "deep/b.txt": "b"})
    Path("out/notes.md").touch()
    make({"a.txt": "a"})
    assert sorted(os.listdir(OUT)) == ["a.txt", "candle-run.json", "notes.md"]


@pytest.mark.parametrize(
    ("command", "source"), [("infer", "first"), ("release", "first"), ("prepare", "second")]
)
def test_what_is_not_made_again_is_deleted_only_with_overwrite(command, source):
    make({"a.txt": "a", "b.txt": "b"}, command=command, inputs=[Path("first")])
    with pytest.raises(CandleError, match=r"b\.txt .* would be deleted"):
        make({"a.txt": "new"}, command=command, inputs=[Path(source)], overwrite=False)
    assert visible() == {"a.txt": "a0", "b.txt": "b0"}
    make({"a.txt": "new"}, command=command, inputs=[Path(source)], overwrite=True)
    assert visible() == {"a.txt": "new0"}


@pytest.mark.parametrize("name", ["a.txt", "b.txt", "c.txt"])
def test_a_file_that_is_not_ours_needs_overwrite(name):
    make({"a.txt": "a", "b.txt": "b"})
    write_text(OUT / name, "mine")
    with pytest.raises(CandleError, match=f"{name}.*--overwrite"):
        make({"a.txt": "a", "c.txt": "c"}, overwrite=False)
    assert (OUT / name).read_text() == "mine"
    make({"a.txt": "a", "c.txt": "c"}, overwrite=True)
    assert not differences()


@pytest.mark.parametrize("source", ["out/in", "out/in/a.txt", "link"])
def test_an_input_is_never_replaced_or_removed(source):
    make({"in/a.txt": "a"})
    Path("link").symlink_to("out/in")
    with pytest.raises(CandleError, match="never"):
        make({"in/a.txt": "b"}, inputs=[Path(source)], overwrite=True)
    make({"b.txt": "b"}, inputs=[Path(source)], overwrite=True)
    assert Path("out/in/a.txt").read_text() == "a0"


def test_another_commands_folder_is_refused():
    make({"best.txt": "a"}, command="train")
    with pytest.raises(CandleError, match="candle train"):
        make({"a.txt": "a"}, overwrite=True)


def test_an_unfinished_folder_and_each_part_of_it_is_refused():
    planned = {"train/a.txt": "a", "train/b.txt": "b", "val/c.txt": "c"}
    with pytest.raises(KeyboardInterrupt):
        make(planned, stop_at="train/b.txt")
    for folder in (Path(), OUT, OUT / "train"):
        with pytest.raises(CandleError, match="unfinished"):
            inspect(folder)
    assert make(planned) == ["train/b.txt", "val/c.txt"]
    assert not differences(OUT / "train")


def test_a_reader_names_what_differs_even_in_a_copy():
    make({name: name for name in ("a.txt", "b.txt", "c.txt")})
    shutil.copytree(OUT, "copy", copy_function=shutil.copy)
    before = os.stat("copy/a.txt")
    Path("copy/a.txt").write_text("A.txt0")
    os.utime("copy/a.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    Path("copy/b.txt").rename("copy/d.txt")
    found = inspect(Path("copy"))
    assert [found.changed, found.removed, found.added] == [[Path(f"copy/{n}.txt")] for n in "abd"]


def test_a_record_says_nothing_of_an_unrelated_folder_below_it():
    make({"a.txt": "a"})
    write_text(OUT / "mine/b.txt", "b")
    assert not inspect(OUT / "mine").records


def test_a_second_writer_is_refused_and_a_killed_one_blocks_nobody():
    script = """
from pathlib import Path
from candle_cli.storage.output_folder import lock_folder
with lock_folder(Path("out"), "synth") as folder:
    folder.begin({"number": 0}, {"a.txt": "a", "b.txt": "b"})
    with folder.writing("a.txt") as path:
        path.write_text("a0")
    with folder.writing("b.txt") as path:
        path.write_text("b0")
        print(flush=True)
        input()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(CandleError, match="in use"):
            make({"a.txt": "a"})
        process.kill()
    assert make({"a.txt": "a", "b.txt": "b"}) == ["b.txt"]
    assert sorted(os.listdir(OUT)) == ["a.txt", "b.txt", "candle-run.json"]


@pytest.mark.parametrize("name", ["../mine.txt", "{cwd}/mine.txt"])
def test_a_record_cannot_have_files_outside_its_folder_deleted(name):
    Path("mine.txt").touch()
    record = {"command": "synth", "files": {name.format(cwd=Path.cwd()): {}}}
    write_text(OUT / "candle-run.json", json.dumps(record))
    with pytest.raises(CandleError, match="not a path inside"):
        make({"a.txt": "a"})
    make({"a.txt": "a"}, overwrite=True)
    assert Path("mine.txt").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_name_that_is_not_utf8_is_recorded():
    planned = {os.fsdecode(b"caf\xe9.txt"): "a"}
    assert (make(planned), make(planned)) == (list(planned), [])
    assert not differences()
