"""Results, blends and zips that a release wrote must open in this one. Never regenerate them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from candle_cli.imaging.reading import read_image
from candle_cli.results import ResultSet

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def _version_1(_isolated):
    shutil.copytree(FIXTURES / "v1", ".", dirs_exist_ok=True)


def test_a_run_record_still_fills_the_readme(candle):
    readme = candle("package-submission results --json").json["readme"]
    assert (readme["runtime"], readme["on_cpu"], readme["extra_data"]) == (0.25, True, True)


def test_a_blend_gives_the_same_picture(candle):
    candle("ensemble prepared/val/input prepared/val/gt -o out --blend blend.json")
    (blended,) = Path("out").glob("*.png")
    assert np.abs(read_image(blended).astype(int) - read_image(Path("blended.png"))).max() <= 1


def test_results_of_version_1_are_scored_and_blended(candle):
    assert candle("score results prepared/val/gt --metrics psnr --json").json["count"] == 1
    candle("ensemble results results -o out")
    readme = candle("package-submission out --json").json["readme"]
    assert (readme["runtime"], readme["extra_data"]) == (pytest.approx(0.5, abs=0.4), True)


def test_an_interrupted_run_of_version_1_is_finished(candle):
    """It could leave an image that its record does not list."""
    shutil.copytree("prepared/val/input", "in")
    shutil.copy("prepared/train/input/0001_00001.bmp", "in")
    shutil.copy("results/0000_00000.png", "results/0001_00001.png")
    assert "0001_00001.png" in candle("package-submission results", code=1).err
    line = "infer in -o results --weights end.safetensors --json"
    assert "--overwrite" in candle(line, code=1).err
    assert len(candle(f"{line} --overwrite").json["written"]) == 2
    candle("package-submission results")


def test_a_record_and_a_blend_of_version_2(candle):
    stored = FIXTURES / "v2"
    readme = candle("package-submission --json", stored / "blended").json["readme"]
    assert (readme["on_cpu"], readme["extra_data"]) == (True, True)
    line = "ensemble end.safetensors results --inputs prepared/val/input --tta flips -o out --blend"
    candle(line, stored / "blend.json")
    found, expected = (read_image(f / "0000_00000.png") for f in (Path("out"), stored / "blended"))
    assert np.abs(found.astype(int) - expected).max() <= 1


def test_results_of_version_2_get_their_training_images_from_the_checkpoint(candle):
    shutil.copytree(FIXTURES / "v3/results", "old")
    record = json.loads(Path("old/candle-run.json").read_text())
    for weights, count in (("end.safetensors", 0), (FIXTURES / "v3/end.safetensors", 1)):
        Path("old/candle-run.json").write_text(json.dumps(record | {"weights_path": str(weights)}))
        assert len(ResultSet.open(Path("old")).lineage.trained_on) == count

    line = "package-submission old --inputs"
    candle(line, "prepared/train/input")
    shutil.copy("prepared/val/input/0000_00000.bmp", "prepared/train/input/0001_00001.bmp")
    assert "other-inputs" in candle(line, "prepared/train/input", code=1).err


@pytest.mark.parametrize("name", ["blended", "blended.zip"])
def test_results_and_a_zip_of_version_3_know_their_inputs_and_history(name):
    results = ResultSet.open(FIXTURES / "v4" / name)
    assert results.lineage.allowed == ("other-members", "trained-on")
    assert results.lineage.trained_on
    assert results.for_inputs(ResultSet.open(Path("prepared/val/input")).images) == results.images


def test_a_blend_of_version_3_passes_on_what_was_allowed(candle):
    line = "ensemble prepared/val/input prepared/val/gt -o out --json --blend"
    assert candle(line, FIXTURES / "v4/blend.json").json["allowed"] == ["trained-on"]
