import errno
import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest

from candle_cli.imaging.images import read_header, read_image, write_image
from candle_cli.runtime.files import file_hash
from tests.support import photo, start, wait_for, write_photos

INFER = "infer in -o out --weights tiny.safetensors"

pytestmark = pytest.mark.usefixtures("weights")


def record():
    return json.loads(Path("out/candle-run.json").read_text())


def test_outputs_keep_their_path_and_size_and_are_recorded(candle, weights):
    write_photos("in", ["a.jpg", "deep/é b.png"], (101, 67))
    assert candle(f"{INFER} --json").json["written"] == ["a.png", "deep/é b.png"]
    header = read_header(Path("out/deep/é b.png"))
    assert (header.size, header.format, header.mode) == ((101, 67), "PNG", "RGB")
    assert record()["weights_sha256"] == file_hash(weights)
    assert record()["settings"]["tile"] == 32  # The checkpoint's.
    assert record()["seconds_per_image"] > 0


def test_a_cpu_runs_in_fp32_by_default(candle):
    write_photos("in", ["a.png"])
    candle(f"{INFER} --device cpu")
    assert (record()["device"], record()["settings"]["precision"]) == ("cpu", "fp32")


@pytest.mark.parametrize(
    ("flags", "name", "dtype"),
    [
        ("--format jpg", "a.jpg", np.uint8),
        ("--format tiff --bit-depth 16", "a.tiff", np.uint16),
        ("--bit-depth 16", "a.png", np.uint16),
    ],
)
def test_other_output_formats(candle, flags, name, dtype):
    write_photos("in", ["a.png"], (101, 67))
    candle(f"{INFER} {flags}")
    assert read_image(Path("out", name)).dtype == dtype


def test_a_bad_file_is_named_and_the_rest_are_written(candle):
    write_photos("in", ["a.png", "b.jpg", "z.png"])
    Path("in/b.jpg").write_bytes(Path("in/b.jpg").read_bytes()[:800])
    Path("in/empty.png").touch()
    ran = candle(f"{INFER} --json", code=1)
    assert ran.json["written"] == ["a.png", "z.png"]
    assert "b.jpg" in ran.err
    assert "empty.png" in ran.err


def test_two_inputs_for_one_output_are_refused_before_any_work(candle):
    write_photos("in", ["a.jpg", "a.png"])
    error = candle(INFER, code=1).err
    assert "a.jpg" in error
    assert "a.png" in error
    assert not Path("out").exists()


@pytest.mark.parametrize("source", ["in", "in/a.png"])
def test_an_input_is_never_overwritten(candle, source):
    before = file_hash(write_photos("in", ["a.png"]) / "a.png")
    candle(f"infer {source} -o in --weights tiny.safetensors", code=1)
    assert file_hash(Path("in/a.png")) == before


def test_results_inside_the_input_folder_are_not_taken_for_inputs(candle):
    write_photos("in", ["a.png"])
    for _ in range(2):
        assert "not searched" in candle("infer in -o in/out --weights tiny.safetensors").err
    assert [path.name for path in Path("in/out").rglob("*.png")] == ["a.png"]


def test_a_second_run_redoes_only_what_changed(candle):
    write_photos("in", ["a.png", "b.png", "c.png"])
    candle(INFER)
    write_image(Path("in/b.png"), photo(9, (40, 40)))
    Path("out/c.png").unlink()
    assert candle(f"{INFER} --json").json["skipped"] == ["a.png"]
    assert candle(f"{INFER} --overwrite --json").json["skipped"] == []
    assert candle(f"{INFER} --tta flips --json").json["skipped"] == []


def test_two_workers_give_the_same_files(candle):
    write_photos("in", ["a.png", "b.png", "c.png"], (70, 50))
    candle(f"{INFER} --device cpu")
    candle("infer in -o two --weights tiny.safetensors --device cpu --devices 2")
    for name in record()["images"]:
        np.testing.assert_array_equal(read_image(Path("two", name)), read_image(Path("out", name)))


def test_a_full_disk_leaves_no_half_file_and_a_second_run_finishes(candle, monkeypatch):
    write_photos("in", ["a.png", "b.png"])
    write = Path.write_bytes

    def fill(path, data):
        if data[1:4] != b"PNG":
            return write(path, data)
        write(path, data[:50])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill)
        assert "No space left" in candle(INFER, code=1).err
    assert os.listdir("out") == ["candle-run.json"]
    assert len(candle(f"{INFER} --json").json["written"]) == 2


def test_an_unwritable_output_is_named(candle):
    write_photos("in", ["a.png"])
    Path("out").touch()
    assert "cannot write to out" in candle(INFER, code=1).err


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_is_finished_by_the_next(candle, ending):
    names = [f"{number:02d}.png" for number in range(40)]
    write_photos("in", names, (96, 64))
    process = start(INFER)
    wait_for(Path("out/02.png").exists, process)
    process.send_signal(ending)
    error = process.communicate()[1]
    assert "Traceback" not in error
    assert ending == signal.SIGKILL or "interrupted" in error
    assert all(read_image(path).shape == (64, 96, 3) for path in Path("out").glob("*.png"))
    candle(INFER)
    assert sorted(os.listdir("out")) == [*names, "candle-run.json"]


@pytest.mark.parametrize(
    "flags", ["--format jpg --bit-depth 16", "--tile 32 --overlap 20", "--device tpu", "--tile 0"]
)
def test_wrong_usage_exits_with_2(candle, flags):
    write_photos("in", ["a.png"])
    assert flags.split()[-2] in candle(f"{INFER} {flags}", code=2).err
