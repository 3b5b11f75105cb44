"""The demo and the bundled models."""

import csv
from pathlib import Path

import numpy as np

import candle_cli
from candle_cli.imaging.images import find_images, read_image
from candle_cli.metrics.fidelity import colour_error, psnr


def test_the_demo_ends_with_better_scores_a_report_and_a_checked_zip(candle, demo):
    with (demo / "scores.csv").open(encoding="utf-8-sig") as file:
        gains = [float(row["psnr"]) - float(row["inputs_psnr"]) for row in csv.DictReader(file)]
    assert np.mean(gains) > 2
    assert "side-by-side" in (demo / "report.html").read_text(encoding="utf-8")
    assert candle("check-submission --json", demo / "submission.zip").json["count"] == len(gains)


def test_the_demo_keeps_out_of_a_folder_in_use(candle):
    Path("thesis.txt").touch()
    assert "not empty" in candle("demo -o .", code=1).err


def test_the_bundled_model_beats_white_balance_on_real_pairs(reference):
    """Shades of grey has 12.5°, and the unchanged inputs have 17.83 dB."""
    restore, folder = candle_cli.load(), reference / "data/pairs/coloured"
    pairs = [
        (restore(read_image(path)), read_image(folder / "gt" / path.name))
        for path in find_images(folder / "input")
    ]
    assert np.mean([colour_error(*pair) for pair in pairs]) < 11.5
    assert np.mean([psnr(*pair) for pair in pairs]) > 17.83 + 2
