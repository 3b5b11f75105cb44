from pathlib import Path

import numpy as np
import pytest
import torch

from candle_cli.analysis import analyze as run
from candle_cli.analysis.consistency import mean_and_worst, shared_pca
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.writing import write_image
from tests.reports.figures import record_figures
from tests.support import TINY_ENCODER, write_photos

pytestmark = pytest.mark.usefixtures("data")


def test_worst_is_the_mean_of_the_lowest_tenth():
    assert mean_and_worst(torch.arange(20.0)) == (9.5, 0.5)


def test_equal_features_get_equal_colours_in_both_images():
    first = torch.randn(8, 4, 4)
    second = torch.cat([first[:, :2], torch.randn(8, 2, 4)], 1)
    a, b = shared_pca(first, second)
    np.testing.assert_allclose(a[:2], b[:2], atol=1e-5)
    assert np.abs(a[2:] - b[2:]).max() > 0.1


def test_a_ground_truth_image_is_like_itself_and_unlike_other_scenes(candle):
    result = candle(
        f"analyze data/gt data/gt -o out --encoder {TINY_ENCODER} --size 64 --json"
    ).json
    found = result["encoders"][TINY_ENCODER]
    assert (found["mean"], found["worst"]) == pytest.approx((1, 1), abs=1e-5)
    assert found["unrelated"] < 0.99
    assert found["layers"][-1]["mean"] == found["mean"]
    assert len(found["layers"]) == 4


def test_the_figures_show_the_measured_values_and_the_pair(candle, monkeypatch):
    figures = record_figures(monkeypatch)
    write_image(Path("red/0.png"), np.full((64, 64, 3), (200, 0, 0), np.uint8))
    write_image(Path("blue/0.png"), np.full((64, 64, 3), (0, 0, 200), np.uint8))
    candle(f"analyze red blue -o one --encoder {TINY_ENCODER} --size 64")
    sheet = read_image(Path("one/features.png"))
    red, blue = (np.argwhere((sheet == c).all(2)) for c in ((200, 0, 0), (0, 0, 200)))
    assert len(red) == len(blue) > 200 * 200
    assert red[:, 1].max() < blue[:, 1].min()

    ran = candle(f"analyze data/input data/gt -o out --encoder {TINY_ENCODER} --size 64 --json")
    found = ran.json["encoders"][TINY_ENCODER]
    keys = ("mean", "worst", "unrelated")
    bars, means, worsts = figures[-1].axes
    assert [bar.get_height() for bar in bars.patches] == pytest.approx([found[k] for k in keys])
    for line, key in zip(
        [*means.lines, *worsts.lines], ("mean", "unrelated", "worst"), strict=True
    ):
        assert list(line.get_ydata()) == pytest.approx([layer[key] for layer in found["layers"]])
    assert read_image(Path("out/consistency.png")).shape[:2] == (380, 1320)


@pytest.mark.usefixtures("offline")
def test_encoders_that_cannot_be_loaded_are_named(candle, monkeypatch):
    monkeypatch.setattr(run, "DEFAULT_ENCODERS", (*run.DEFAULT_ENCODERS, TINY_ENCODER))
    ran = candle("analyze data/input data/gt -o out --size 64 --json")
    assert list(ran.json["encoders"]) == [TINY_ENCODER]
    assert ran.json["encoders"][TINY_ENCODER]["worst"] < ran.json["encoders"][TINY_ENCODER]["mean"]
    assert all(name in ran.err for name in ("dinov3", "clip", "resnet50"))
    candle("analyze data/input data/gt -o out --encoder resnet50.a1_in1k", code=1)


def test_an_image_of_the_users_is_not_replaced_unasked(candle):
    write_photos("out", ["features.png"])
    line = f"analyze data/input data/gt -o out --encoder {TINY_ENCODER} --size 64 --max-pairs 2"
    assert "features.png" in candle(line, code=1).err
    assert read_image(Path("out/features.png")).shape == (32, 48, 3)
    candle(f"{line} --overwrite")
    candle(line)
