"""`--strength` and `--keep`, in every mode. scikit-image's lightness is the oracle."""

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2lab

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import convert
from candle_cli.imaging.photo import Photo
from candle_cli.inference.settings import InferenceSettings
from tests.inference.test_inference import FakeModel, pipeline
from tests.support import photo, tinted

MODES = ("guided", "resize", "tiled", "tiled-plain", "whole")
DIM = tinted(cv2.resize(photo(size=(12, 8)), (144, 96)), (0.8, 0.55, 0.35))


def lift(pixels):
    """It lifts the shadows most, and removes the warm tint."""
    return (pixels * torch.tensor([1.0, 1.4, 2.1])[:, None, None]) ** 0.6


def restored(image=DIM, **settings):
    return pipeline(FakeModel(lift), **settings)(image)


def lightness(image):
    return rgb2lab(image)[..., 0]


def tint(image):
    return image.mean((0, 1)) / image.mean()


@given(st.sampled_from(MODES), st.sampled_from([np.uint8, np.uint16, np.float32]), st.floats(0, 1))
def test_strength_goes_from_the_input_to_the_result(mode, dtype, strength):
    image = convert(photo(size=(70, 50)), dtype)
    np.testing.assert_array_equal(restored(image, mode=mode, strength=0, keep="exposure"), image)
    expected = strength * restored(image, mode=mode) + (1 - strength) * image
    tolerance = 1e-6 if dtype == np.float32 else 0.51
    np.testing.assert_allclose(
        restored(image, mode=mode, strength=strength), expected, atol=tolerance
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "keep",
    ["exposure", "white-balance", "shadows", "exposure,white-balance", "shadows,white-balance"],
)
def test_what_is_kept_is_the_inputs_and_the_rest_is_the_results(mode, keep):
    result, full = restored(mode=mode, keep=keep), restored(mode=mode)
    assert lightness(full).mean() > lightness(DIM).mean() + 20
    as_bright = full if keep == "white-balance" else DIM
    assert lightness(result).mean() == pytest.approx(lightness(as_bright).mean(), abs=0.5)
    if "white-balance" in keep:
        assert tint(result) == pytest.approx(tint(DIM), abs=0.01)
    else:
        assert tint(result) == pytest.approx(tint(full), abs=0.03)
    moved = np.abs(lightness(result) - lightness(DIM)).mean()
    assert moved < 0.5 if "shadows" in keep else moved > 1


def test_a_white_highlight_stays_white():
    image = DIM.copy()
    image[30:60, 30:60] = 255
    assert restored(image, keep="exposure,white-balance")[40:50, 40:50].min() > 250


def test_exposure_is_that_of_the_visible_pixels():
    alpha = np.zeros(DIM.shape[:2], np.uint8)
    alpha[:, :40] = 255

    def darken_right(pixels):
        return pixels * torch.linspace(1.5, 0.2, pixels.shape[3])

    result = pipeline(FakeModel(darken_right), keep="exposure").run(Photo(DIM, alpha), np.uint8)[0]
    before, after = (lightness(image[:, :40]).mean() for image in (DIM, result.pixels))
    assert after == pytest.approx(before, abs=0.7)


@given(
    st.tuples(*[st.sampled_from([0, 3, 128, 255])] * 3),
    st.sampled_from([0.0, 1.0]),
    st.sampled_from(["guided", "tiled"]),
)
def test_black_white_and_pure_colours_give_finite_results(colour, level, mode):
    image = (
        np.float32(colour)
        / 255
        * np.linspace(1, 0.9, 60, dtype=np.float32)[:, None, None].repeat(60, 1)
    )
    model = FakeModel(lambda pixels: pixels * 0 + level)
    for keep in ("exposure,white-balance", "shadows,white-balance"):
        result = pipeline(model, mode=mode, keep=keep)(image)
        assert 0 <= result.min() <= result.max() <= 1


@pytest.mark.parametrize("settings", [{"strength": 1.5}, {"strength": -0.1}, {"keep": "shadow"}])
def test_a_wrong_choice_is_refused(settings):
    with pytest.raises(CandleError, match=next(iter(settings))):
        InferenceSettings.parse(settings, "load")


def test_evaluate_gives_each_choice_a_row(candle, data, weights):
    line = f"evaluate {weights} --data data --split all --metrics psnr"
    shown = candle(f"{line} --keep exposure,shadows --keep white-balance --strength 0.5").out
    assert "--keep exposure,shadows" in shown
    assert "--keep white-balance" in shown
