from pathlib import Path

import numpy as np
import pytest
import torch

from candle_cli.analysis import analyze as run
from candle_cli.analysis.consistency import mean_and_worst, shared_pca
from candle_cli.imaging.images import read_image
from tests.support import TINY_ENCODER, write_photos

pytestmark = pytest.mark.usefixtures("data")


def test_worst_is_the_mean_of_the_lowest_tenth():
    assert mean_and_worst(torch.arange(20.0)) == (9.5, 0.5)


def test_equal_features_get_equal_colours_in_both_pictures():
    first = torch.randn(8, 4, 4)
    second = torch.cat([first[:, :2], torch.randn(8, 2, 4)], 1)
    a, b = shared_pca(first, second)
    np.testing.assert_allclose(a[:2], b[:2], atol=1e-5)
    assert np.abs(a[2:] - b[2:]).max() > 0.1


def test_a_truth_is_like_itself_and_unlike_other_scenes(candle):
    result = candle(
        f"analyze data/gt data/gt -o out --encoder {TINY_ENCODER} --size 64 --json"
    ).json
    found = result["encoders"][TINY_ENCODER]
    assert (found["mean"], found["worst"]) == pytest.approx((1, 1), abs=1e-5)
    assert found["unrelated"] < 0.99
    assert found["layers"][-1]["mean"] == found["mean"]
    assert len(found["layers"]) == 4
    assert all(read_image(Path("out", name)).std() for name in ("features.png", "consistency.png"))


@pytest.mark.usefixtures("offline")
def test_encoders_that_cannot_be_loaded_are_named(candle, monkeypatch):
    monkeypatch.setattr(run, "DEFAULT_ENCODERS", (*run.DEFAULT_ENCODERS, TINY_ENCODER))
    ran = candle("analyze data/input data/gt -o out --size 64 --json")
    assert list(ran.json["encoders"]) == [TINY_ENCODER]
    assert ran.json["encoders"][TINY_ENCODER]["worst"] < ran.json["encoders"][TINY_ENCODER]["mean"]
    assert all(name in ran.err for name in ("dinov3", "clip", "resnet50"))
    candle("analyze data/input data/gt -o out --encoder resnet50.a1_in1k", code=1)


def test_a_picture_of_the_users_is_not_replaced_unasked(candle):
    write_photos("out", ["features.png"])
    line = f"analyze data/input data/gt -o out --encoder {TINY_ENCODER} --size 64 --max-pairs 2"
    assert "features.png" in candle(line, code=1).err
    assert read_image(Path("out/features.png")).shape == (32, 48, 3)
    candle(f"{line} --overwrite")
    candle(line)
