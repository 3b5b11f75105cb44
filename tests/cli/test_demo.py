"""The demo and the bundled models."""

import csv
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import typer.main

import candle_cli
from candle_cli.checkpoints.assets import find_checkpoint
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.cli.app import app
from candle_cli.cli.demo import blend_verdict
from candle_cli.imaging.arrays import convert, resize, to_float
from candle_cli.imaging.color import to_linear, to_srgb
from candle_cli.imaging.reading import find_images, read_image
from candle_cli.metrics.fidelity import colour_error, psnr
from candle_cli.metrics.protocols import PROTOCOLS
from candle_cli.synthetic.folders import demo_folder
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.state import read_saved_run
from tests.support import ROOT, write_photos


def test_the_demo_ends_with_better_scores_a_report_and_a_checked_zip(candle, demo):
    with (demo / "scores.csv").open(encoding="utf-8-sig") as file:
        gains = [float(row["psnr"]) - float(row["inputs_psnr"]) for row in csv.DictReader(file)]
    assert np.mean(gains) > 2
    assert "data:image/" in (demo / "report.html").read_text(encoding="utf-8")
    assert candle("check-submission --json", demo / "submission.zip").json["count"] == len(gains)


@pytest.mark.parametrize(("blend", "verdict"), [(21.5, "is 0.50 dB above"), (20, "does not beat")])
def test_the_demo_says_whether_its_blend_beats_both_members(demo, blend, verdict):
    header = (demo / "scores.csv").read_text(encoding="utf-8-sig").splitlines()[0].split(",")
    columns = [column for column in header if column.endswith("psnr")]
    members = iter(["21", "17"])
    values = [{"psnr": str(blend), "inputs_psnr": "30"}.get(c) or next(members) for c in columns]
    Path("scores.csv").write_text(f"{','.join(columns)}\n{','.join(values)}\n")
    assert verdict in blend_verdict(Path("scores.csv"))


def test_the_demo_keeps_out_of_a_folder_in_use(candle):
    Path("thesis.txt").touch()
    assert "not empty" in candle("demo -o .", code=1).err


def test_the_demos_finetuning_gains_and_draws_a_curve(demo):
    with (demo / "run/metrics.csv").open(encoding="utf-8-sig") as file:
        scores = [float(row["psnr"]) for row in csv.DictReader(file) if row["psnr"]]
    assert len(scores) >= 8
    assert scores[-1] > read_saved_run(demo / "run").state.starting_scores["psnr"] + 0.5


def test_no_folder_of_the_demo_is_named_like_a_command_a_recipe_or_a_protocol(demo):
    recipes = (path.stem for path in (ROOT / "candle_cli/recipes").glob("*.toml"))
    taken = {*typer.main.get_command(app).commands, *recipes, *PROTOCOLS}
    assert not taken & {path.name for path in demo.iterdir()}


def test_the_demo_can_run_again_in_its_own_folder_and_keeps_a_users_file():
    for _ in range(2):
        with demo_folder(Path("demo")):
            assert len(find_images(Path("demo/photos/train/gt"))) == 8
        write_photos("demo/photos/train", ["mine.png"])
    with demo_folder(Path("demo")):
        assert Path("demo/photos/train/mine.png").exists()


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        ("candle-small", ROOT / "weights/candle-small.toml"),
        ("densesr-small", ROOT / "weights/densesr-small.toml"),
        ("candle-srd", "srd"),
    ],
)
def test_a_bundled_model_was_trained_with_its_recipe(name, recipe):
    recipe, path = load_recipe(str(recipe)), find_checkpoint(name)
    shipped = Checkpoint.read(path)
    trained_with = Recipe.parse(shipped.training.recipe, name)
    assert shipped.config == recipe.model
    for part in ("data", "loss", "optimiser"):
        assert getattr(trained_with, part) == getattr(recipe, part)
    assert shipped.training.samples == sum(s.steps * s.batch for s in recipe.stages)
    assert path.stat().st_size < 12e6


@pytest.mark.parametrize("name", ["candle-small", "candle-srd"])
def test_a_bundled_model_lifts_a_hard_shadow_from_the_ground(name):
    gt = resize(skimage.data.gravel()[..., None].repeat(3, 2), (256, 256))
    light, rows, columns = to_linear(gt), *np.ogrid[:256, :256]
    shadow = (rows - 150) ** 2 + (columns - 90) ** 2 < 70**2
    light[shadow] *= np.float32([0.2, 0.23, 0.3])
    result = candle_cli.load(name)(convert(to_srgb(light), np.uint8))
    assert result[shadow].mean() / result[~shadow].mean() == pytest.approx(1, abs=0.12)


def grey_world(image):
    return white_balanced(image, 1)


def shades_of_grey(image):
    return white_balanced(image, 6)


def white_balanced(image, power):
    light = to_linear(image)
    light /= np.mean(light**power, (0, 1)) ** (1 / power)
    return convert(to_srgb(light * 0.85 / np.percentile(light.max(2), 99)), np.uint8)


def square_root(image):
    return convert(np.sqrt(to_float(image)), np.uint8)


@pytest.mark.parametrize(
    ("name", "baseline", "has_tint"),
    [
        ("coloured", grey_world, True),
        ("coloured", shades_of_grey, True),
        ("challenge-colour", shades_of_grey, True),
        ("challenge-white", square_root, False),
    ],
)
def test_the_bundled_model_beats_classical_corrections(reference, name, baseline, has_tint):
    """On sets this small, 1° and 0.5 dB are noise, so the lead must be larger."""
    folder = reference / "data/pairs" / name
    paths = find_images(folder / "input")
    pairs = [(read_image(path), read_image(folder / "gt" / path.name)) for path in paths]

    def mean_scores(restore):
        results = [(restore(image), gt) for image, gt in pairs]
        return np.mean([(psnr(*pair), colour_error(*pair)) for pair in results], 0)

    psnr_gain, added_colour_error = mean_scores(candle_cli.load()) - mean_scores(baseline)
    assert psnr_gain > 0.5
    if has_tint:
        assert added_colour_error < -1
