"""What users stored with any release must open in this one. Never regenerate these fixtures."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import candle_cli
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.data.dataset import find_data_set
from candle_cli.data.manifest import Marker
from candle_cli.imaging.reading import read_image
from candle_cli.models.model import Model
from candle_cli.models.priors import Priors
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.state import read_saved_run
from tests.support import write_pairs


@pytest.fixture(autouse=True)
def _version_1(_isolated):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v1", ".", dirs_exist_ok=True)


def waves(*shape):
    return torch.arange(np.prod(shape)).float().mul(0.7).sin().view(shape)


@pytest.mark.parametrize("name", ["candle", "gain", "densesr"])
@torch.no_grad()
def test_a_checkpoint_gives_the_same_picture(name):
    checkpoint = Checkpoint.read(Path(f"{name}.safetensors"))
    network, refiner = checkpoint.config.network, checkpoint.config.refiner
    model = Model(network.build(64), refiner and refiner.build()).eval()
    model.load_state_dict(checkpoint.weights)
    priors = Priors((waves(4, 1, 64, 2, 2) / 6).unbind(), waves(1, 6, 16, 16))
    restored = model(waves(1, 3, 16, 16).abs(), priors)
    np.testing.assert_allclose(restored, np.load(f"{name}.npy"), atol=1e-4)


def test_a_recipe_keeps_its_meaning():
    recipe = load_recipe("recipe.toml")
    assert [(stage.crop, stage.steps) for stage in recipe.stages] == [(16, 2), (16, 2)]
    assert (recipe.model.network.kind, recipe.loss.ssim.weight, recipe.ema) == ("nafnet", 0.7, 0.9)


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


def test_a_stopped_run_of_version_1_refuses_another_number_of_pairs(candle):
    write_pairs(Path("more"), scenes=12, each=1)
    assert "--allow other-data" in candle("train more -o run --resume", code=1).err


def test_a_run_of_version_3_resumes_with_its_own_copy_of_the_code(candle):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v3", "v3")
    assert "changed" not in candle("train prepared -o v3/run --resume --code v3/run/code").err
    found, expected = (
        Checkpoint.read(Path("v3", name)) for name in ("run/last.safetensors", "end.safetensors")
    )
    torch.testing.assert_close(found.weights, expected.weights, atol=1e-4, rtol=0)
    assert found.config == expected.config
    assert (found.config.network.output_index, found.config.network.size_multiple) == (1, 2)


def test_a_run_of_version_2_resumes_on_the_split_that_its_release_guessed(candle):
    """Release 0.2.0 took `indoor` for a scene and held out its 6 pairs. Today, 1 is held out."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/categories", "old")
    assert candle("train old/data -o old/run --resume --code old --json").json["last"]["count"] == 6
    found, expected = (
        Checkpoint.read(Path("old", name)) for name in ("run/last.safetensors", "end.safetensors")
    )
    torch.testing.assert_close(found.weights, expected.weights, atol=1e-4, rtol=0)
    assert len(read_saved_run(Path("old/run")).state.splits[0]["validation"]) == 6


def test_prepared_data_of_version_2_keeps_its_split_when_it_is_prepared_again(candle):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v2/categories", "old")
    line = "prepare old/data --size 16x16 --json -o"
    for folder, held_out in (("old/prepared", 6), ("old/prepared", 6), ("new", 1)):
        assert candle(line, folder).json["splits"]["val"]["pairs"] == held_out


def test_a_run_of_version_4_resumes_on_prepared_data_of_version_3(candle):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v4/training", "v4")
    candle("train v4/prepared -o v4/run --resume --code v4/run/code")
    found, expected = (
        Checkpoint.read(Path("v4", name)) for name in ("run/last.safetensors", "end.safetensors")
    )
    torch.testing.assert_close(found.weights, expected.weights, atol=1e-4, rtol=0)
    for key in ("trained_on", "trained_inputs", "test_overlap", "started_from"):
        assert getattr(found.training, key) == getattr(expected.training, key)
        assert getattr(found.training, key)


@torch.no_grad()
def test_a_checkpoint_of_version_4_runs_its_own_parts_and_its_member():
    shutil.copytree(Path(__file__).parents[1] / "fixtures/v4/parts", "v4")
    model = candle_cli.module("v4/parts.safetensors", code="v4/parts.py")
    np.testing.assert_allclose(model(waves(1, 3, 16, 16).abs()), np.load("v4/parts.npy"), atol=1e-4)
