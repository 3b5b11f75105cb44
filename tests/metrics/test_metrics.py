import math

import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from candle_cli.imaging.arrays import convert
from candle_cli.imaging.tensors import CPU, to_tensor
from candle_cli.metrics import fidelity
from candle_cli.metrics.lookup import canonical_name
from candle_cli.metrics.perceptual import LpipsDistance, frechet_distance
from candle_cli.metrics.torch_metrics import ON_DEVICE, tensor_ssim
from candle_cli.training import losses
from tests.support import photo, tinted

GAUSSIAN = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}


@given(st.integers(11, 600), st.integers(11, 90), st.sampled_from(["gaussian", "uniform"]))
def test_psnr_and_ssim_are_scikit_images(width, height, window):
    a, b = (
        photo(1, (width, height)),
        tinted(photo(1, (width, height))) + photo(2, (width, height)) // 9,
    )
    options = GAUSSIAN if window == "gaussian" else {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fidelity, "_STRIP_PIXELS", 1)
        assert fidelity.psnr(a, b) == pytest.approx(peak_signal_noise_ratio(a, b), abs=1e-9)
        expected = structural_similarity(a, b, channel_axis=2, **options)
        assert fidelity.ssim(a, b, window) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize("metric", [fidelity.psnr, fidelity.ssim, fidelity.colour_error])
def test_eight_and_sixteen_bits_share_one_scale(metric):
    a, b = photo(1), photo(2)
    assert metric(a, convert(b, np.uint16)) == pytest.approx(metric(a, b), abs=1e-5)


def test_colour_error_is_an_angle_that_ignores_dark_ground_truth():
    gt = np.uint8([[[255, 0, 0], [40, 40, 40]]])
    assert fidelity.colour_error(np.uint8([[[9, 9, 0], [0, 0, 9]]]), gt) == pytest.approx(45)
    assert math.isnan(fidelity.colour_error(gt, np.zeros_like(gt)))


@pytest.mark.parametrize("spelling", ["color", "colour", "Color"])
def test_both_spellings_name_the_colour_metric(spelling):
    assert canonical_name(spelling) == "colour"


def test_the_ssim_loss_is_scikit_images():
    a, b = photo(1), tinted(photo(1))
    expected = structural_similarity(a, b, channel_axis=2, **GAUSSIAN)
    for with_gradient in (False, True):
        value = tensor_ssim(to_tensor(a).requires_grad_(with_gradient), to_tensor(b))
        assert value.item() == pytest.approx(expected, abs=1e-4)
    loss = losses.Loss(losses.LossConfig(), lambda kind, _: losses.TERMS[kind])(
        losses.Prediction(to_tensor(a), to_tensor(a)), to_tensor(b)
    )[0]
    equation_9 = np.abs(a / 255 - b / 255).mean() + 0.7 * (1 - expected)
    assert float(loss) == pytest.approx(equation_9, abs=1e-4)


@given(st.integers(0, 1000))
def test_fid_equals_the_matrix_square_root_form(seed):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(0, 1, (40, 6)), rng.normal(0.5, 2, (30, 6))
    first, second = np.cov(x.T), np.cov(y.T)
    root = scipy.linalg.sqrtm(first @ second).real
    expected = np.square(x.mean(0) - y.mean(0)).sum() + np.trace(first + second - 2 * root)
    assert frechet_distance(x, y) == pytest.approx(expected)


def test_fid_of_five_images_is_finite_and_of_the_same_set_zero():
    x, y = np.random.default_rng(0).random((2, 5, 2048))
    assert 0 < frechet_distance(x, y) < math.inf
    assert frechet_distance(x, x) == 0


@torch.no_grad()
def test_lpips_in_blocks_equals_the_whole_images(metric_weights):
    a, b = photo(1, (401, 275)), photo(2, (401, 275))
    lpips = LpipsDistance(metric_weights, CPU, block=128)
    whole = lpips.network(to_tensor(a), to_tensor(b), normalize=True)
    assert lpips(a, b) == pytest.approx(float(whole), abs=1e-6)


CALIBRATION = {
    "psnr": ([21.1136, 20.9872, 27.0139, 23.3003, 21.6187], 1e-3),
    "ssim": ([0.673173, 0.932519, 0.989635, 0.967428, 0.630729], 1e-5),
    "lpips": ([0.7237, 0.2572, 0.0508, 0.0521, 0.4253], 2e-4),
}


@pytest.mark.usefixtures("metric_weights")
def test_published_scores_of_five_tid2013_pairs(candle, reference):
    folders = [reference / "data/calibration/five" / side for side in ("pred", "gt")]
    scores = candle("score --json", *folders).json
    for name, (values, tolerance) in CALIBRATION.items():
        assert [row[name] for row in scores["images"]] == pytest.approx(values, abs=tolerance)
    assert scores["mean"]["fid"] == pytest.approx(225.368, abs=0.05)
    rows = candle("score --json --protocol candle --metrics ssim", *folders).json["images"]
    expected = [0.641202, 0.927903, 0.989162, 0.968187, 0.628929]
    assert [row["ssim"] for row in rows] == pytest.approx(expected, abs=1e-5)


def test_published_colour_errors_of_doing_nothing(candle, reference):
    for name, expected in (("coloured", 17.9), ("mixed", 8.7)):
        folders = [reference / "data/pairs" / name / side for side in ("input", "gt")]
        scores = candle("score --json --metrics colour", *folders).json
        assert scores["mean"]["colour"] == pytest.approx(expected, abs=0.05)


@given(st.integers(11, 60), st.integers(11, 60), st.integers(0, 255), st.integers(0, 2**16))
def test_the_torch_metrics_equal_the_numpy_ones(height, width, brightest, seed):
    rng = np.random.default_rng(seed)
    gt = rng.integers(brightest + 1, size=(height, width, 3), dtype=np.uint8)
    result = gt * rng.integers(2, size=(height, width, 1), dtype=np.uint8)
    planes = [torch.from_numpy(image).permute(2, 0, 1) for image in (result, gt)]
    for kind, on_device in ON_DEVICE.items():
        expected = pytest.approx(kind()(result, gt), abs=1e-5, nan_ok=True)
        assert on_device(*planes).item() == expected
