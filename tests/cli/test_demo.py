"""The demo and the bundled models."""

import csv
from pathlib import Path

import numpy as np
import pytest
import typer.main

import candle_cli
from candle_cli.checkpoints.assets import find_checkpoint
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.cli.app import app
from candle_cli.imaging.io import find_images, read_image
from candle_cli.metrics.fidelity import colour_error, psnr
from candle_cli.metrics.protocols import PROTOCOLS
from candle_cli.synthetic.folders import demo_folder
from candle_cli.training.recipe_io import load_recipe
from tests.support import ROOT, write_photos


def test_the_demo_ends_with_better_scores_a_report_and_a_checked_zip(candle, demo):
    with (demo / "scores.csv").open(encoding="utf-8-sig") as file:
        gains = [float(row["psnr"]) - float(row["inputs_psnr"]) for row in csv.DictReader(file)]
    assert np.mean(gains) > 2
    assert "data:image/" in (demo / "report.html").read_text(encoding="utf-8")
    assert candle("check-submission --json", demo / "submission.zip").json["count"] == len(gains)


def test_the_demo_keeps_out_of_a_folder_in_use(candle):
    Path("thesis.txt").touch()
    assert "not empty" in candle("demo -o .", code=1).err


def test_the_demos_finetuning_gains_and_draws_a_curve(demo):
    with (demo / "run/metrics.csv").open(encoding="utf-8-sig") as file:
        scores = [float(row["psnr"]) for row in csv.DictReader(file) if row["psnr"]]
    assert len(scores) >= 8
    assert scores[-1] > scores[0] + 0.5


def test_no_folder_of_the_demo_is_named_like_a_command_a_recipe_or_a_protocol(demo):
    recipes = (path.stem for path in (ROOT / "candle_cli/recipes").glob("*.toml"))
    taken = {*typer.main.get_command(app).commands, *recipes, *PROTOCOLS}
    assert not taken & {path.name for path in demo.iterdir()}


def test_the_demo_takes_over_a_folder_of_version_1():
    write_photos("old/photos/train", ["rocket.png", "mine.png"])
    Path("old/.candle-demo").touch()
    for _ in range(2):
        with demo_folder(Path("old")):
            assert [path.name for path in Path("old/photos/train").glob("*.png")] == ["mine.png"]
            assert len(find_images(Path("old/photos/train/gt"))) == 8


@pytest.mark.parametrize("name", ["candle-small", "densesr-small"])
def test_one_recipe_describes_a_bundled_models_whole_training(name):
    recipe = load_recipe(str(ROOT / f"weights/{name}.toml"))
    shipped = Checkpoint.read(find_checkpoint(name))
    assert recipe.model == shipped.config
    samples = sum(stage.steps * stage.batch for stage in recipe.stages)
    assert samples == shipped.training.samples + shipped.training.earlier_samples


@pytest.mark.parametrize(
    ("name", "colour_to_beat", "psnr_to_beat"),
    [
        ("coloured", 12.5, 19.18),
        ("challenge-colour", 19.0, 16.51),
        ("challenge-white", np.inf, 13.64),
    ],
)
def test_the_bundled_model_beats_plain_corrections(reference, name, colour_to_beat, psnr_to_beat):
    """The figures are those of shades of grey, grey world, or a square-root curve.

    On sets this small, 1° and 0.5 dB are noise.
    """
    restore, folder = candle_cli.load(), reference / "data/pairs" / name
    pairs = [
        (restore(read_image(path)), read_image(folder / "gt" / path.name))
        for path in find_images(folder / "input")
    ]
    assert np.mean([colour_error(*pair) for pair in pairs]) < colour_to_beat - 1
    assert np.mean([psnr(*pair) for pair in pairs]) > psnr_to_beat + 0.5
