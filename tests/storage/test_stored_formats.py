"""What users stored with any release must open in this one. Never regenerate these fixtures."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.data.dataset import find_data_set
from candle_cli.data.manifest import Marker
from candle_cli.imaging.io import read_image
from candle_cli.models.model import Model
from candle_cli.models.priors import Priors
from candle_cli.training.recipe_io import load_recipe


@pytest.fixture(autouse=True)
def _version_1(_isolated):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", ".", dirs_exist_ok=True)


def waves(*shape):
    return torch.arange(np.prod(shape)).float().mul(0.7).sin().view(shape)


@pytest.mark.parametrize("name", ["candle", "gain", "densesr"])
@torch.no_grad()
def test_a_checkpoint_gives_the_same_picture(name):
    checkpoint = Checkpoint.read(Path(f"{name}.safetensors"))
    model = Model(checkpoint.config.network, checkpoint.config.refiner, 64).eval()
    model.load_state_dict(checkpoint.weights)
    priors = Priors((waves(4, 1, 64, 2, 2) / 6).unbind(), waves(1, 6, 16, 16))
    restored = model(waves(1, 3, 16, 16).abs(), priors)
    np.testing.assert_allclose(restored, np.load(f"{name}.npy"), atol=1e-4)


def test_a_recipe_keeps_its_meaning():
    recipe = load_recipe("recipe.toml")
    assert [(stage.crop, stage.steps) for stage in recipe.stages] == [(16, 2), (16, 2)]
    assert (recipe.model.network.kind, recipe.loss.ssim, recipe.ema) == ("nafnet", 0.7, 0.9)


def test_prepared_data_keeps_its_split():
    found = find_data_set(Path("prepared"))
    assert {split: len(pairs) for split, pairs in found.splits.items()} == {"train": 1, "val": 1}
    assert found.synthetic
    assert read_image(found.splits["val"][0].gt).shape == (16, 16, 3)
    assert Marker.read(Path("candle-synth.json")).settings["seed"] == 0


def test_a_stopped_run_resumes_to_the_same_weights(candle):
    assert "after step 3" in candle("train prepared -o run --recipe recipe.toml --resume").err
    found, expected = (
        Checkpoint.read(Path(n)) for n in ("run/last.safetensors", "end.safetensors")
    )
    torch.testing.assert_close(found.weights, expected.weights, atol=1e-4, rtol=0)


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
    assert "--overwrite" in candle("infer in -o results", code=1).err
    assert len(candle("infer in -o results --weights end.safetensors --json").json["written"]) == 2
    candle("package-submission results")


def test_a_record_and_a_blend_of_version_2(candle):
    stored = Path(__file__).parents[1] / "fixtures/v2"
    readme = candle("package-submission --json", stored / "blended").json["readme"]
    assert (readme["on_cpu"], readme["extra_data"]) == (True, True)
    line = "ensemble end.safetensors results --inputs prepared/val/input --tta flips -o out --blend"
    candle(line, stored / "blend.json")
    found, expected = (read_image(f / "0000_00000.png") for f in (Path("out"), stored / "blended"))
    assert np.abs(found.astype(int) - expected).max() <= 1


def test_a_run_of_version_3_resumes_with_its_own_copy_of_the_code(candle):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v3", "v3")
    assert "changed" not in candle("train prepared -o v3/run --resume --code v3/run/code").err
    found, expected = (
        Checkpoint.read(Path("v3", name)) for name in ("run/last.safetensors", "end.safetensors")
    )
    torch.testing.assert_close(found.weights, expected.weights, atol=1e-4, rtol=0)
    assert found.config == expected.config
    assert (found.config.network.output_index, found.config.network.size_multiple) == (1, 2)
