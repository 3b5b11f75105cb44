import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import pywt
import torch
from hypothesis import given
from hypothesis import strategies as st

import candle_cli
from candle_cli.ensemble.blend import blend_images
from candle_cli.imaging.images import read_image, to_float, write_image
from candle_cli.metrics.fidelity import psnr
from tests.support import photo, tinted, write_photos

NAMES = [f"{number}.png" for number in range(4)]


def blurred(image):
    return cv2.GaussianBlur(image, (0, 0), 2)


def cast(image):
    return cv2.add(image, (15, 0, -15))


@pytest.fixture(autouse=True)
def _members(_isolated):
    for folder, change in (("gt", np.copy), ("blur", blurred), ("tint", cast)):
        write_photos(folder, NAMES, (128, 96), change)


def result(name="out/0.png"):
    return read_image(Path(name))


def test_weights_are_normalised_and_the_mean_is_rounded_once(candle):
    assert candle("ensemble blur tint -o out --weight 3 --weight 7 --json").json["count"] == 4
    exact = 0.3 * result("blur/0.png") + 0.7 * result("tint/0.png")
    assert np.abs(result() - exact).max() <= 0.501


@given(st.integers(1, 70), st.integers(1, 70), st.lists(st.floats(0, 1), min_size=4, max_size=6))
def test_blending_an_image_with_itself_changes_nothing(width, height, shares):
    image = photo(size=(width, height))
    weights = np.array([shares, 1 - np.array(shares)])
    np.testing.assert_array_equal(blend_images([image, image], weights), image)


def test_a_band_blend_is_pywavelets():
    a, b = photo(1, (96, 80)), photo(2, (96, 80))
    bands = [pywt.wavedec2(x.astype(float), "sym4", level=3, axes=(0, 1)) for x in (a, b)]
    expected = pywt.waverec2([bands[0][0], *bands[1][1:]], "sym4", axes=(0, 1)).clip(0, 255)
    found = blend_images([a, b], np.array([[1.0, 0, 0, 0], [0, 1, 1, 1]]))
    assert np.abs(found - expected).max() <= 0.501


def test_a_fitted_blend_beats_the_equal_one_by_5_db_on_new_images(candle):
    fit = candle("ensemble blur tint -o fit --fit gt --json").json["fit"]
    assert fit["chosen"] == "per_band"
    assert len(fit["psnr"]["members"]) == 2
    truth = photo(99, (150, 100))
    write_image(Path("a/new.png"), blurred(truth))
    write_image(Path("b/new.png"), cast(truth))
    candle("ensemble a b -o fitted --blend fit/blend.json")
    candle("ensemble a b -o equal")
    assert psnr(result("fitted/new.png"), truth) > psnr(result("equal/new.png"), truth) + 5


def test_the_simpler_blend_is_kept_unless_a_richer_one_wins(candle):
    write_photos("opposite", NAMES, (128, 96), lambda image: cv2.subtract(image, (15, 0, -15)))
    assert candle("ensemble tint opposite -o out --fit gt --json").json["fit"]["chosen"] == "equal"


def test_a_saved_blend_checks_its_members_and_survives_notepad(candle):
    candle("ensemble blur tint -o fit --fit gt")
    blend = Path("fit/blend.json")
    assert "another order" in candle(f"ensemble tint blur -o out --blend {blend}", code=1).err
    assert "2 members" in candle(f"ensemble tint -o out --blend {blend}", code=1).err
    text = blend.read_text()
    blend.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    candle(f"ensemble blur tint -o out --blend {blend}")
    np.testing.assert_array_equal(result(), result("fit/0.png"))
    blend.write_bytes(text.encode("utf-16"))
    assert "UTF-8" in candle(f"ensemble blur tint -o out --blend {blend}", code=1).err


@pytest.mark.parametrize(("name", "message"), [("2.png", "40×40"), ("odd.png", "odd.png")])
def test_members_that_differ_are_refused_before_any_work(candle, name, message):
    write_photos("tint", [name], (40, 40))
    assert message in candle("ensemble blur tint -o out", code=1).err
    assert not Path("out").exists()


def test_a_models_output_is_blended_before_rounding(candle, weights):
    candle("ensemble tiny.safetensors blur -o out --inputs tint")
    exact = candle_cli.load(weights).run(result("tint/0.png"), np.float32)[0] * 127.5
    assert np.abs(result() - exact - result("blur/0.png") / 2).max() < 0.51
    assert sorted(path.name for path in Path("out").iterdir()) == [*NAMES, "candle-run.json"]


@pytest.mark.usefixtures("weights")
def test_runtimes_are_summed_and_unknown_ones_are_not_invented(candle):
    infer = "infer tint --weights tiny.safetensors --json -o"
    times = [candle(infer, folder).json["seconds_per_image"] for folder in "ab"]
    candle("ensemble a b -o out")
    assert candle("package-submission out --json").json["readme"]["runtime"] > sum(times)
    candle("ensemble a blur -o out")
    assert json.loads(Path("out/candle-run.json").read_text())["seconds_per_image"] is None
    assert "--runtime" in candle("package-submission out", code=1).err


@torch.no_grad()
def test_a_third_party_network_is_a_member(candle):
    pytest.importorskip("spandrel")
    from spandrel.architectures.NAFNet import NAFNet

    network = NAFNet(img_channel=3, width=4, enc_blk_nums=[1], dec_blk_nums=[1])
    torch.save({"params": network.state_dict()}, "nafnet.pth")
    lit = tinted(photo(size=(64, 48)))
    write_image(Path("in/0.png"), lit)
    candle("ensemble nafnet.pth -o out --inputs in")
    expected = network(torch.from_numpy(to_float(lit)).permute(2, 0, 1)[None]).clamp(0, 1)
    assert np.abs(result() - expected[0].permute(1, 2, 0).numpy() * 255).max() < 0.6
