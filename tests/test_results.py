"""Every command that reads results refuses the same faults, because all use `ResultSet`."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.imaging.writing import write_image
from candle_cli.inference.pipeline import Pipeline
from candle_cli.release.script import Reproduction
from candle_cli.results import ResultSet
from candle_cli.storage.hashing import short_hash
from candle_cli.storage.records import TrainingRecord
from tests.support import photo, tinted

INFER = "infer data/val/input -o out --weights tiny.safetensors"
READERS = [
    "score out data/{split}/gt --metrics psnr",
    "evaluate out --data data --split {split} --metrics psnr",
    "figure out --inputs data/{split}/input -o figure.png",
    "ensemble out -o blend --inputs data/{split}/input",
    "ensemble out out -o blend --fit data/{split}/gt",
    "package-submission out --inputs data/{split}/input",
    "release out -o release --inputs data/{split}/input",
]


@pytest.fixture(autouse=True)
def _results(candle, weights, monkeypatch):
    """Validation and test images of the same names and sizes, and the results of the first."""
    for split, first in (("val", 0), ("test", 10)):
        for number in range(3):
            write_image(Path(f"data/{split}/gt/{number}.png"), photo(first + number))
            write_image(Path(f"data/{split}/input/{number}.png"), tinted(photo(first + number)))
    candle(INFER)
    checked = Reproduction("0.png", "cpu", 60, 1)
    monkeypatch.setattr("candle_cli.release.release.check_release", lambda *_: checked)


@pytest.mark.parametrize("reader", READERS)
def test_results_of_other_inputs_are_refused_even_after_a_move(candle, reader):
    Path("data").rename("moved")
    line = reader.replace("data/", "moved/").replace("--data data", "--data moved")
    assert "--allow other-inputs" in candle(line.format(split="test"), code=1).err
    candle(line.format(split="val"))


@pytest.mark.parametrize("reader", [*READERS, "infer out -o twice --weights tiny.safetensors"])
def test_an_unfinished_rerun_and_a_changed_file_are_refused(candle, monkeypatch, reader):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Pipeline, "run", interrupt)
        candle(f"{INFER} --tta flips", code=130)
    assert "--allow unfinished" in candle(reader.format(split="val"), code=1).err
    assert "3 already done" in candle(INFER).out
    write_image(Path("out/1.png"), photo(5))
    assert "--allow changed-files" in candle(reader.format(split="val"), code=1).err


@pytest.mark.parametrize(
    "rerun", [INFER, "ensemble tiny.safetensors --inputs data/val/input -o out"]
)
def test_a_rerun_that_was_stopped_before_it_wrote_anything_is_noticed(candle, monkeypatch, rerun):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "build", interrupt)
        candle(rerun, code=130)
    assert "--allow unfinished" in candle("package-submission out", code=1).err
    candle(INFER)
    candle("package-submission out")


def test_a_rerun_that_was_killed_while_it_loaded_its_model_is_noticed(candle):
    Path("out/.candle-lock").touch()
    assert "--allow unfinished" in candle("package-submission out", code=1).err


@pytest.mark.parametrize(
    "reader", ["ensemble out -o blend", "package-submission out", "release out -o r"]
)
def test_incomplete_results_are_refused(candle, reader):
    Path("out/1.png").unlink()
    assert "--allow incomplete" in candle(reader, code=1).err


@pytest.mark.parametrize("other", ["test", "tiny.safetensors --inputs data/test/input"])
def test_members_that_ran_on_different_inputs_are_refused(candle, other):
    candle("infer data/test/input -o test --weights tiny.safetensors")
    assert "--allow other-inputs" in candle(f"ensemble out {other} -o blend", code=1).err
    assert not Path("blend").exists()


def test_results_of_results_still_belong_to_the_first_inputs(candle):
    candle("infer out -o twice --weights tiny.safetensors")
    candle("ensemble twice out -o blend")
    for folder in ("twice", "blend"):
        candle(f"package-submission {folder} --inputs data/val/input")
        candle(f"package-submission {folder} --inputs data/test/input", code=1)


def test_a_zip_knows_its_inputs(candle):
    candle("package-submission out -o a.zip")
    moved = shutil.move("a.zip", "data")
    candle(f"check-submission {moved} --inputs data/val/input")
    assert "other files" in candle(f"check-submission {moved} --inputs data/test/input", code=1).out
    with pytest.raises(CandleError, match="--allow other-inputs"):
        ResultSet.open(Path(moved)).ground_truth(Path("data/test/gt"))


def test_what_was_allowed_shows_in_all_that_follows(candle):
    candle("infer data/test/input -o test --weights tiny.safetensors")
    candle("ensemble out test -o blend --allow other-inputs --allow unfinished")
    candle("infer blend -o twice --weights tiny.safetensors --report page.html")
    shown = [
        candle("package-submission twice -o a.zip").out,
        candle("check-submission a.zip").out,
        Path("page.html").read_text(),
    ]
    for text in shown:
        assert "--allow other-inputs" in text
        assert "--allow unfinished" not in text  # That check did not fail.


def test_training_images_are_known_without_the_checkpoint(candle, weights):
    hashes = tuple(sorted(f"{number * 7919**3:012x}"[-12:] for number in range(20_000)))
    training = TrainingRecord(extra_data=False, trained_on=hashes)
    replace(Checkpoint.read(weights), training=training).write(weights)
    candle(INFER)
    weights.unlink()
    candle("ensemble out -o blend")
    candle("package-submission blend -o a.zip")
    for location in ("out", "blend", "a.zip"):
        assert ResultSet.open(Path(location)).lineage.trained_on == hashes


def test_training_on_the_inputs_is_declared(candle, weights):
    seen = (short_hash(Path("data/val/input/2.png")),)
    training = TrainingRecord(extra_data=False, trained_inputs=seen)
    replace(Checkpoint.read(weights), training=training).write(weights)
    for split, answer in (("val", "Yes. Trained on 1 of the test inputs."), ("test", "No")):
        candle(f"infer data/{split}/input -o {split} --weights tiny.safetensors")
        candle(f"release {split} -o release")
        assert f"used in training | {answer} |" in Path("release/factsheet.md").read_text()
        readme = candle(f"package-submission {split}").out
        assert ("Trained on 1 of" in readme) == (split == "val")


def test_ground_truth_that_candle_wrote_must_be_unchanged(candle):
    candle("synth data/val/gt -o made")
    write_image(next(Path("made/gt").glob("*.png")), photo(5))
    with pytest.raises(CandleError, match="--allow changed-files"):
        ResultSet.open(Path("made/input")).ground_truth(Path("made/gt"))


def test_inputs_are_not_taken_for_ground_truth(candle):
    for number in range(3):
        write_image(Path(f"mixed/{number}_shadow_free.png"), photo(number))
        write_image(Path(f"mixed/{number}_shadow.png"), tinted(photo(number)))
    candle("infer mixed -o both --weights tiny.safetensors")
    with pytest.raises(CandleError, match="--allow inputs-as-gt"):
        ResultSet.open(Path("both")).ground_truth(Path("mixed"))
