import errno
import json
import os
import shutil
import signal
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import save_file

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.encoders import pretrained
from candle_cli.imaging.reading import read_header, read_image
from candle_cli.imaging.writing import write_image
from candle_cli.inference.pipeline import Pipeline
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.output_folder import lock_folder
from candle_cli.storage.records import TrainingRecord
from tests.support import TINY_ENCODER, photo, start, tinted, tiny_config, wait_for, write_photos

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
        candle("infer in -o in/out --weights tiny.safetensors")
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
    ("flags", "message"),
    [
        ("--format jpg --bit-depth 16", "JPEG holds 8 bits"),
        ("--tile 32 --overlap 20", "half of the tile"),
        ("--device tpu", "--device"),
        ("--tile 0", "--tile"),
        ("--tta 4", "flips"),
    ],
)
def test_wrong_usage_exits_with_2(candle, flags, message):
    write_photos("in", ["a.png"])
    assert message in candle(f"{INFER} {flags}", code=2).err


@pytest.mark.parametrize(("lit", "gt"), [("input", "gt"), ("low", "high"), ("lq/a", "hq/a")])
def test_ground_truth_is_never_replaced(candle, lit, gt):
    write_photos(lit, ["0.png"])
    before = file_hash(write_photos(gt, ["0.png"]) / "0.png")
    for flag in ("", "--overwrite"):
        assert "never" in candle(f"infer {lit} -o {gt} {flag}", code=1).err
    assert os.listdir(gt) == ["0.png"]
    assert file_hash(Path(gt, "0.png")) == before


def test_an_unrelated_file_is_replaced_only_when_asked(candle):
    before = file_hash(write_photos("ph", ["a.jpg", "a.png"]) / "a.png")
    line = "infer ph/a.jpg -o ph --weights tiny.safetensors"
    assert "--overwrite" in candle(line, code=1).err
    assert file_hash(Path("ph/a.png")) == before
    candle(f"{line} --overwrite")
    assert candle(f"{line} --json").json["skipped"] == ["a.png"]


def test_every_reader_refuses_an_interrupted_run(candle, monkeypatch):
    write_photos("in", ["a.png", "b.png"])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "run", interrupt)
        candle(f"{INFER} --tta flips", code=130)
    assert "finish that run" in candle("package-submission out", code=1).err
    write_photos("out", ["a.png"])
    for line in (
        "score out in --metrics psnr",
        "ensemble out in -o blend",
        "infer out -o again",
        "package-submission out --runtime 1 --cpu --extra-data",
    ):
        assert "finish that run" in candle(line, code=1).err


def test_a_result_that_was_replaced_is_neither_done_nor_declared(candle):
    write_photos("in", ["a.png", "b.png"])
    candle(INFER)
    shutil.copy("in/b.png", "out")
    assert "b.png" in candle(INFER, code=1).err
    assert "--runtime" in candle("package-submission out --allow changed-files", code=1).err


def test_an_input_is_known_by_its_content(candle):
    write_photos("in", ["a.bmp", "b.bmp", "c.bmp"])
    candle(INFER)
    before = os.stat("in/a.bmp")
    shutil.copy("in/b.bmp", "in/a.bmp")
    os.utime("in/a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert candle(f"{INFER} --json").json["written"] == ["a.png"]


def test_single_images_join_the_same_models_results(candle):
    write_photos("in", ["a.png", "b.png", "c.png"])
    for name in "ab":
        candle(f"infer in/{name}.png -o out --weights tiny.safetensors")
    assert list(record()["images"]) == ["a.png", "b.png"]
    line = "infer in/c.png -o out --weights tiny.safetensors --tta flips"
    assert "would be deleted" in candle(line, code=1).err
    assert list(record()["images"]) == ["a.png", "b.png"]
    candle(f"{line} --overwrite")
    assert sorted(os.listdir("out")) == ["c.png", "candle-run.json"]


@pytest.mark.parametrize(
    "line", ["infer {} --weights tiny.safetensors", "ensemble tiny.safetensors --inputs {}"]
)
@pytest.mark.parametrize("names", [["a.png", "b.png"], ["c.png"]])
def test_results_of_other_inputs_are_not_lost(candle, line, names):
    write_photos("monday", ["a.png", "b.png"])
    write_photos("tuesday", names, change=tinted)
    candle(line.format("monday"), "-o", "out")
    Path("monday").rename("moved")
    before = record()
    assert "--overwrite" in candle(line.format("tuesday"), "-o", "out", code=1).err
    assert record() == before
    candle(line.format("moved"), "-o", "out")


def test_a_result_stays_if_its_input_has_become_unreadable(candle):
    write_photos("in", ["a.png", "b.png"])
    candle(INFER)
    Path("in/b.png").write_bytes(b"")
    assert "was kept" in candle(INFER, code=1).err
    assert Path("out/b.png").is_file()


def test_other_encoder_weights_redo_the_images(candle):
    write_photos("in", ["a.png"])
    candle(INFER)
    line = f"{INFER} --json --encoder-weights encoder.safetensors"
    for _ in range(2):
        encoder = pretrained.build_untrained(TINY_ENCODER).state_dict()
        save_file({k: value * 1.1 for k, value in encoder.items()}, "encoder.safetensors")
        assert candle(line).json["written"] == ["a.png"]
    assert candle(line).json["skipped"] == ["a.png"]
    assert Path(record()["encoder_weights"]).samefile("encoder.safetensors")


def test_a_folder_in_use_is_refused(candle):
    write_photos("in", ["a.png"])
    with lock_folder(Path("out"), "infer"):
        for line in (INFER, "ensemble in in -o out"):
            assert "in use" in candle(line, code=1).err


def test_a_second_model_inherits_what_the_first_must_declare(candle, weights):
    training = TrainingRecord(extra_data=True, used_test_inputs=True)
    replace(Checkpoint.read(weights), training=training).write(Path("first.safetensors"))
    write_photos("photos", ["a.png"])
    seconds = candle("infer photos -o in --weights first.safetensors --json").json
    candle(INFER)
    assert (record()["extra_data"], record()["used_test_inputs"]) == (True, True)
    assert record()["seconds_per_image"] > seconds["seconds_per_image"]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_a_latin_1_name_is_restored_and_cannot_be_zipped(candle):
    write_photos("in", [os.fsdecode(b"caf\xe9.png")])
    candle(f"{INFER} --report page.html")
    assert len(candle(f"{INFER} --json").json["skipped"]) == 1
    candle("ensemble out in -o blend")
    assert "rename it" in candle("package-submission out", code=1).err


def test_a_link_to_itself_is_named(candle):
    write_photos("in", ["a.png"])
    for name in ("in/loop.png", "loop"):
        Path(name).symlink_to(Path(name).name)
    for line in (INFER, "infer loop -o out", "infer in -o loop"):
        assert "loop" in candle(line, code=1).err
    assert Path("out/a.png").is_file()
    assert "loop.png" in candle("package-submission out", code=1).err


def test_the_report_shows_each_result(candle):
    write_photos("in", ["a.png", "deep/b.png"])
    candle(f"{INFER} --report page.html")
    assert "deep/b.png" in Path("page.html").read_text()


@pytest.fixture
def own_network():
    """The command that runs a trained network of the user's, whose code is in `mine.py`."""
    Path("mine.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, image):\n"
        "        return image / 2\n"
    )
    config = tiny_config(kind="mine.py:Net").with_code(["mine.py"])
    Checkpoint(config, {}, TrainingRecord(steps=1)).write(Path("mine.safetensors"))
    return "infer in -o out --weights mine.safetensors --code mine.py"


@pytest.mark.parametrize(
    ("size", "flags", "mode"),
    [
        ((30, 20), "", "resize"),
        ((30, 20), "--mode guided", "whole"),
        ((48, 32), "", "whole"),
        ((96, 64), "", "guided"),
    ],
)
def test_by_default_a_small_image_is_enlarged_as_in_training(
    candle, own_network, size, flags, mode
):
    write_photos("in", ["a.png"], size)
    assert f"mode {mode}" in candle(f"{own_network} {flags}").out
    assert read_header(Path("out/a.png")).size == size


@pytest.mark.parametrize(
    "reading", ["numpy.array(PIL.Image.open(f'{0}.png'))", "cv2.imread('0.png')"]
)
def test_an_edit_to_a_file_that_the_network_reads_redoes_the_results(candle, reading):
    Path("mine.py").write_text(
        "import cv2, numpy, PIL.Image, torch\n"
        "class Net(torch.nn.Module):\n"
        f"    def forward(self, image): return image * 0 + {reading}.mean() / 255\n"
    )
    config = tiny_config(kind="mine.py:Net").with_code(["mine.py"])
    Checkpoint(config, {}, TrainingRecord()).write(Path("mine.safetensors"))
    write_photos("in", ["a.png"])
    line = "infer in -o out --weights mine.safetensors --code mine.py --json"
    for level in (50, 100):
        write_image(Path("0.png"), np.full((2, 2, 3), level, np.uint8))
        candle(line)
        assert (read_image(Path("out/a.png")) == level).all()
    assert candle(line).json["skipped"] == ["a.png"]


def test_a_result_that_memory_changed_is_neither_reused_nor_submitted(candle, monkeypatch):
    write_photos("in", ["a.png"], (96, 64))
    line = f"{INFER} --mode whole --json"

    def fail(*_):
        raise MemoryError

    with monkeypatch.context() as patch:
        patch.setattr("candle_cli.inference.pipeline._check_main_memory", fail)
        candle(line)
    assert "--allow low-memory" in candle("package-submission out", code=1).err
    assert candle(line).json["written"] == ["a.png"]
    candle("package-submission out")


@pytest.mark.parametrize("broken", ["imgae / 2", "image * torch.nan"])
def test_a_broken_network_keeps_the_earlier_results(candle, own_network, broken):
    write_photos("in", ["a.png", "b.png"])
    candle(own_network)
    before = {path: path.read_bytes() for path in Path("out").glob("*.*") if path.is_file()}
    Path("mine.py").write_text(Path("mine.py").read_text().replace("image / 2", broken))
    candle(f"{own_network} --allow edited-code", code=1)
    assert "--allow unfinished" in candle("package-submission out", code=1).err
    assert {path: path.read_bytes() for path in before} == before


def test_an_edit_to_candle_itself_redoes_the_results(candle, monkeypatch):
    write_photos("in", ["a.png"])
    candle(INFER)
    assert candle(f"{INFER} --json").json["skipped"] == ["a.png"]
    monkeypatch.setattr("candle_cli.inference.folder.candle_source_hash", lambda: "edited")
    assert candle(f"{INFER} --json").json["written"] == ["a.png"]


def test_the_pass_that_compiles_is_not_the_timed_one(candle, monkeypatch):
    run, records = Pipeline.run, []

    def numbered(*arguments):
        image, made = run(*arguments)
        records.append(made.model_copy(update={"seconds": 1 if records else 100}))
        return image, records[-1]

    monkeypatch.setattr("torch.nn.Module.compile", lambda _: None)
    monkeypatch.setattr(Pipeline, "run", numbered)
    write_photos("in", ["a.png", "b.png"])
    assert candle(f"{INFER} --compile --json").json["seconds_per_image"] == 1
