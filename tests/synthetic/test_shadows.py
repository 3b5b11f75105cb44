from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from candle_cli.errors import CandleError
from candle_cli.imaging.color import to_linear
from candle_cli.imaging.writing import write_image
from candle_cli.synthetic.occluders import draw_shadow
from candle_cli.synthetic.shadows import measure_shadow
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.training_data import gather
from tests.support import photo, tinted, write_photos

pytestmark = pytest.mark.usefixtures("data")


def test_a_measured_shadow_has_the_real_depth_and_tint_and_no_exposure():
    gt = to_linear(photo(0, (64, 64)))
    shadowed = 0.8 * gt
    shadowed[:, :24] *= np.float32([0.2, 0.25, 0.3])
    shadow = measure_shadow(gt, shadowed)
    np.testing.assert_allclose(shadow[:, :20].mean((0, 1)), [0.2, 0.25, 0.3], atol=0.04)
    np.testing.assert_allclose(shadow[:, 28:], 1, atol=0.02)


@given(st.integers(0, 10**6), st.integers(1, 80), st.integers(1, 80))
def test_an_occluder_only_takes_light_away(seed, width, height):
    shadow = draw_shadow((width, height), np.random.default_rng(seed))
    assert shadow.shape == (height, width)
    assert 0 <= shadow.min() <= shadow.max() <= 1 + 1e-6
    assert shadow.mean() < 1


def test_some_shadows_have_light_all_around_them():
    shadows = [draw_shadow((48, 48), np.random.default_rng(seed)) for seed in range(200)]
    edges = [np.concatenate([each[[0, -1]], each.T[[0, -1]]]) for each in shadows]
    islands = [
        edge.min() > 0.95 and shadow.mean() < 0.92
        for shadow, edge in zip(shadows, edges, strict=True)
    ]
    assert 6 <= sum(islands) <= 40


def test_a_real_pair_keeps_its_inputs_exposure_and_white_balance():
    for scene in range(3):
        gt = photo(10 + scene)
        image = tinted(gt, [0.9, 0.8, 0.7])
        image[:, :12] //= 3
        write_image(Path(f"pairs/gt/{scene}.png"), gt)
        write_image(Path(f"pairs/input/{scene}.png"), image)
    source = relit(["pairs"], "own_shadow=1").training[0]
    for seed in range(5):
        sample = source.crop(0, 24, np.random.default_rng(seed))
        assert np.abs(sample.input / 255 - sample.gt)[:, -6:].mean() < 0.015


def relit(folders, setting):
    recipe = load_recipe("tiny.toml", [f"data.relight={{{setting}}}"])
    return gather(list(map(Path, folders)), recipe)


def test_validation_and_training_never_borrow_each_others_shadows():
    write_photos("photos", [f"{n}.png" for n in range(4)], size=(40, 40))
    for scene in range(6):
        gt = photo(10 + scene)
        write_image(Path(f"pairs/gt/{scene}.png"), gt)
        write_image(Path(f"pairs/input/{scene}.png"), np.hstack([gt[:, :24] // 3, gt[:, 24:]]))
    data = relit(["photos", "pairs"], "borrowed_shadow=1")
    assert data.training[0].real_pairs == data.training[1].captures
    assert data.validation["photos"].real_pairs == data.validation["pairs"].captures
    with pytest.raises(CandleError, match="needs a data set of pairs"):
        relit(["photos"], "borrowed_shadow=1")


def test_a_close_up_is_under_one_saturated_colour_whatever_the_mix():
    write_photos("photos", ["a.png", "b.png"], change=lambda image: image[..., :1].repeat(3, 2))
    source = relit(["photos"], "even=1000,close_up=1").training[0]
    means = [source.crop(0, 16, np.random.default_rng(n)).input.mean((0, 1)) for n in range(20)]
    assert np.mean([mean.min() / mean.max() for mean in means]) < 0.55
