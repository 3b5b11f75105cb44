"""The modes, on stand-in networks whose right result is known."""

from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import candle_cli
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import convert, full_scale, to_float
from candle_cli.imaging.flips import D4
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.shifts import SHIFTS
from candle_cli.imaging.tensors import to_image, to_tensor
from candle_cli.imaging.tiling import blend_weights, spread
from candle_cli.inference import guided
from candle_cli.inference.guided import ColorMap
from candle_cli.inference.pipeline import Pipeline
from candle_cli.inference.settings import InferenceSettings, as_flags
from candle_cli.metrics.fidelity import psnr
from candle_cli.models.config import ModelConfig
from candle_cli.models.priors import Priors
from candle_cli.models.procedure import Procedure
from tests.support import photo

MODES = ("guided", "tiled", "tiled-plain")


class FakeModel:
    """A model made of a function, which remembers the sizes that it was shown."""

    working_size, tile, device, geometry = (48, 32), 32, torch.device("cpu"), None
    procedure, is_trained_here, is_foreign = Procedure(), False, False
    tta = "none"

    def __init__(self, function=lambda pixels: pixels):
        self.function, self.sizes = function, []

    def prepare(self, downscaled, geometry):
        return None

    def restore(self, regions, windows, context):
        self.sizes.append(tuple(regions.shape[2:]))
        return self.function(regions.clone())


def pipeline(restorer, working_size=(48, 32), **settings):
    restorer.working_size = working_size
    return Pipeline(restorer, InferenceSettings(**settings))


@pytest.mark.parametrize("tta", ["none", "shifts", "flips", "d4"])
@pytest.mark.parametrize("mode", MODES)
def test_an_identity_model_changes_no_pixel(mode, tta):
    image = photo(size=(97, 131))
    np.testing.assert_array_equal(pipeline(FakeModel(), mode=mode, tta=tta)(image), image)


@given(st.integers(1, 120), st.integers(1, 120), st.sampled_from(MODES))
def test_every_size_survives(width, height, mode):
    image = photo(size=(width, height))
    np.testing.assert_array_equal(pipeline(FakeModel(), mode=mode)(image), image)


@given(st.integers(1, 3000), st.integers(16, 800), st.floats(0, 0.5))
def test_tile_weights_are_positive_and_sum_to_one(length, tile, share):
    spans, total = spread(length, tile, int(tile * share)), np.zeros(length)
    for span, weights in zip(spans, blend_weights(spans), strict=True):
        assert weights.min() > 0
        total[span] += weights
    np.testing.assert_allclose(total, 1, atol=1e-5)


@pytest.mark.parametrize("overlap", [0, 4])
def test_tiles_that_disagree_leave_no_step(overlap):
    ramp = np.linspace(60, 180, 131)[None, :, None].repeat(97, 0).repeat(3, 2).round()
    offsets = np.random.default_rng(0).uniform(-0.1, 0.1, 1000).tolist()
    wayward = FakeModel(lambda pixels: pixels + offsets.pop())
    result = pipeline(wayward, mode="tiled", overlap=overlap)(ramp.astype(np.uint8))
    assert len(wayward.sizes) > 10
    for axis in (0, 1):
        assert np.abs(np.diff(result - ramp, axis=axis)).max() <= 1


@pytest.mark.parametrize("mode", ["auto", *MODES])
def test_the_network_never_sees_more_than_a_tile_or_the_working_size(mode):
    restorer = FakeModel()
    pipeline(restorer, mode=mode)(photo(size=(300, 200)))
    assert max(height * width for height, width in restorer.sizes) <= 48 * 32


DTYPES = st.sampled_from([np.uint8, np.uint16, np.float32])


@given(st.integers(7, 90), st.integers(5, 90), DTYPES, DTYPES)
def test_rows_and_strips_apply_a_colour_map_as_torch_interpolates_it(width, height, dtype, wanted):
    generator = torch.Generator().manual_seed(width)
    color_map = ColorMap(torch.randn(1, 3, 4, 5, 7, generator=generator) / 2)
    image = convert(photo(size=(width, height)), dtype)
    expected = to_image(color_map.apply_with_gradients(to_tensor(image))).clip(0, 1)
    rounding = 0 if wanted == np.float32 else 0.5 / full_scale(wanted)
    for apply in (guided._apply_in_rows, guided._apply_in_strips):
        apply(image, color_map, result := np.empty(image.shape, wanted))
        np.testing.assert_allclose(to_float(result), expected, rtol=0, atol=rounding + 1e-5)


def test_guided_mode_keeps_native_detail_under_a_gain():
    image, gain = photo(size=(480, 320)), np.float32([0.6, 1.0, 1.1])
    restorer = FakeModel(lambda pixels: pixels * torch.from_numpy(gain)[:, None, None])
    expected = convert(to_float(image) * gain, np.uint8)
    assert psnr(pipeline(restorer, mode="guided")(image), expected) > 48


def test_guided_mode_leaves_no_halo_at_a_shadows_edge():
    lit = np.full((320, 480, 3), 0.7, np.float32)
    cv2.circle(lit, (233, 151), 97, (0.2, 0.3, 0.6), -1)
    restorer = FakeModel(lambda pixels: torch.full_like(pixels, 0.7))
    assert np.abs(pipeline(restorer, mode="guided")(lit) - 0.7).max() < 0.1  # Of a step of 0.5.


@pytest.mark.parametrize("mode", MODES)
def test_running_out_of_memory_restarts_with_smaller_tiles(mode):
    def frugal(pixels):
        if max(pixels.shape[2:]) > 64:
            raise torch.OutOfMemoryError
        return pixels

    image = photo(size=(300, 200))
    run = pipeline(FakeModel(frugal), (150, 100), mode=mode, tile=256).run
    result, record = run(Photo(image), np.uint8)
    np.testing.assert_array_equal(result.pixels, image)
    assert record.tile == 64
    assert "out of memory" in record.notes[0]


def test_other_errors_are_not_taken_for_memory():
    def broken(pixels):
        raise RuntimeError("CUDA error: device-side assert")

    with pytest.raises(RuntimeError, match="device-side"):
        pipeline(FakeModel(broken))(photo())


def test_an_error_that_no_tile_avoids_is_quoted_since_it_may_not_be_about_memory():
    def broken(pixels):
        raise RuntimeError("GET was unable to find an engine to execute this computation")

    with pytest.raises(CandleError, match=r"GET was unable to find an engine.*LD_LIBRARY_PATH"):
        pipeline(FakeModel(broken))(photo())


def test_nan_in_half_precision_is_retried_in_fp32():
    fragile = FakeModel(lambda pixels: pixels * (np.nan if torch.is_autocast_enabled("cpu") else 1))
    result, record = pipeline(fragile, precision="fp16").run(Photo(photo()), np.uint8)
    np.testing.assert_array_equal(result.pixels, photo())
    assert "fp32" in record.notes[0]


def test_nan_in_fp32_is_an_error():
    with pytest.raises(CandleError, match="NaN"):
        pipeline(FakeModel(lambda pixels: pixels * np.nan))(photo())


@pytest.mark.parametrize("size", [(48, 32), (101, 67)])
@pytest.mark.parametrize("mode", MODES)
def test_values_are_rounded_and_not_truncated(mode, size):
    image = photo(size=size)
    result = pipeline(FakeModel(lambda pixels: pixels - 0.3 / 255), mode=mode)(image)
    np.testing.assert_array_equal(result, image)


@pytest.mark.parametrize("mode", MODES)
def test_a_flat_image_stays_flat(weights, mode):
    result = candle_cli.load(weights, mode=mode)(np.full((67, 101, 3), (200, 90, 40), np.uint8))
    assert np.ptp(result, axis=(0, 1)).max() == 0


@pytest.mark.parametrize("symmetry", D4)
def test_eight_way_augmentation_commutes_with_every_flip_and_rotation(weights, symmetry):
    def turn(image):
        return symmetry.apply(torch.from_numpy(image).permute(2, 0, 1)).permute(1, 2, 0).numpy()

    restore, image = candle_cli.load(weights, tta="d4"), to_float(photo())
    np.testing.assert_allclose(restore(turn(image)), turn(restore(image)), atol=1e-5)


@pytest.mark.parametrize("symmetry", D4)
def test_a_rotated_window_sees_the_rotated_priors(symmetry):
    whole, window = torch.rand(1, 1, 8, 8), torch.tensor([[0.5, -0.25, 0.5, 0.5]])
    turned = Priors(windows=symmetry.apply_to_windows(window))
    expected = symmetry.apply(Priors(windows=window).aligned(whole, (4, 4)))
    torch.testing.assert_close(turned.aligned(symmetry.apply(whole), (4, 4)), expected)


@pytest.mark.parametrize("shift", SHIFTS)
def test_a_window_sees_the_same_priors_after_a_shift(shift):
    whole, window = torch.rand(1, 1, 20, 30), torch.tensor([[0.4, -0.25, 0.5, 0.3]])
    moved = Priors(windows=shift.apply_to_windows(window, 30, 20))
    expected = Priors(windows=window).aligned(whole, (4, 6))
    torch.testing.assert_close(moved.aligned(shift.apply(whole), (4, 6)), expected)


@pytest.mark.parametrize("shift", SHIFTS)
@pytest.mark.parametrize(("height", "mode"), [(1, "edge"), (11, "edge"), (12, "reflect")])
def test_a_shift_mirrors_the_edges_of_an_image_that_is_large_enough(shift, height, mode):
    image = torch.rand(1, 3, height, 30)
    margins = (0, 0), (0, 0), (shift.top, 11 - shift.top), (shift.left, 11 - shift.left)
    np.testing.assert_array_equal(shift.apply(image), np.pad(image, margins, mode))
    assert torch.equal(shift.undo(shift.apply(image)), image)


def test_shifts_cancel_a_pattern_that_follows_the_grid_of_tokens():
    def rippled(pixels):
        rows, columns = (torch.sin(torch.arange(n) * 2 * torch.pi / 14) for n in pixels.shape[2:])
        return pixels + 0.05 * (rows[:, None] + columns)

    image = to_float(photo()) / 2 + 0.25
    plain, shifted = (
        np.abs(pipeline(FakeModel(rippled), tta=tta)(image) - image).max()
        for tta in ("none", "shifts")
    )
    assert shifted < plain / 8


@pytest.mark.parametrize(
    ("settings", "passes"),
    [
        ({}, 4),
        ({"tta": "none"}, 1),
        ({"tta": "flips"}, 4),
        ({"tta": "d4"}, 8),
        ({"mode": "whole"}, 1),
    ],
)
def test_a_checkpoints_own_augmentation_is_the_default_at_the_working_size(settings, passes):
    model = FakeModel()
    model.tta = "shifts"
    pipeline(model, **settings)(photo())
    assert len(model.sizes) == passes


def test_tiles_in_batches_equal_tiles_one_by_one(weights, monkeypatch):
    image, restore = photo(size=(130, 70)), candle_cli.load(weights, mode="tiled")
    singly = restore(image)
    monkeypatch.setattr("candle_cli.runtime.devices.free_memory", lambda _: 3 * 32**2 * 4096)
    assert psnr(restore(image), singly) > 60


@pytest.mark.parametrize("mode", MODES)
def test_bf16_stays_close_to_fp32(weights, mode):
    half, full = (
        candle_cli.load(weights, mode=mode, precision=precision)(photo(size=(70, 50)))
        for precision in ("bf16", "fp32")
    )
    assert 40 < psnr(half, full) < np.inf


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (np.zeros((4, 4), np.uint8), "H×W×3"),
        (np.zeros((0, 4, 3), np.uint8), "H×W×3"),
        (np.zeros((4, 4, 3), np.int64), "int64"),
        (np.full((4, 4, 3), 255.0), "between 0 and 1"),
        (np.full((4, 4, 3), np.nan), "between 0 and 1"),
    ],
)
def test_the_python_call_names_a_wrong_array(image, message):
    with pytest.raises(CandleError, match=message):
        pipeline(FakeModel())(image)


def test_resize_mode_is_the_plain_enlargement_of_the_working_size():
    image, restorer = photo(size=(150, 70)), FakeModel(lambda pixels: pixels / 2)
    result = pipeline(restorer, mode="resize")(image)
    small = cv2.resize(image, (48, 32), interpolation=cv2.INTER_AREA) / 2
    expected = cv2.resize(small, (150, 70), interpolation=cv2.INTER_CUBIC)
    assert restorer.sizes == [(32, 48)]
    assert np.abs(result - expected).max() < 0.51


@given(st.integers(1, 120), st.integers(1, 120))
def test_resize_mode_returns_the_images_size(width, height):
    image = photo(size=(width, height))
    assert pipeline(FakeModel(), mode="resize")(image).shape == image.shape


def test_plain_tiles_keep_their_own_colours():
    def run(mode):
        darkens_tiles = FakeModel(lambda pixels: pixels / (2 if pixels.shape[-1] == 32 else 1))
        return pipeline(darkens_tiles, mode=mode)(image)

    image = to_float(photo(size=(150, 100)))
    np.testing.assert_allclose(run("tiled-plain"), image / 2, atol=1e-5)
    assert psnr(run("tiled"), image) > 30


@pytest.mark.parametrize(("mode", "seen"), [("guided", (48, 96)), ("resize", (64, 72))])
def test_another_working_size_is_what_the_network_sees(mode, seen):
    restorer = FakeModel()
    settings = InferenceSettings(mode=mode, working_size="72x64")
    Pipeline(restorer, settings)(photo(size=(200, 100)))
    assert restorer.sizes == [seen]
    assert settings.document()["working_size"] == [72, 64]


@pytest.mark.parametrize("size", ["72", "72x", "8x8", "99999x20", "1x2x3"])
def test_a_wrong_working_size_is_named(size):
    with pytest.raises(CandleError, match="working_size"):
        InferenceSettings.parse({"working_size": size}, "load")


@pytest.mark.parametrize(
    ("working_size", "settings"),
    [
        ("native", {}),
        ((48, 32), {"mode": "whole"}),
        ((48, 32), {"working_size": "native"}),
    ],
)
def test_whole_mode_is_one_pass_over_the_native_pixels(working_size, settings):
    image, model = photo(size=(1100, 801)), FakeModel(lambda pixels: pixels.flip(3))
    model.working_size = working_size
    result, record = Pipeline(model, InferenceSettings(**settings)).run(Photo(image), np.uint8)
    assert (model.sizes, record.mode) == ([(801, 1100)], "whole")
    np.testing.assert_array_equal(result.pixels, image[:, ::-1])


def test_a_native_model_can_still_run_on_a_downscaled_image():
    model = FakeModel()
    Pipeline(model, InferenceSettings(working_size="50x25"))(photo(size=(200, 100)))
    pipeline(model, "native", mode="guided")(photo(size=(1200, 900)))
    assert model.sizes == [(25, 50), (768, 1024)]


@pytest.mark.parametrize("working_size", ["native", (48, 32)])
def test_whole_mode_falls_back_to_tiles_with_a_note(working_size):
    def frugal(pixels):
        if max(pixels.shape[2:]) > 64:
            raise torch.OutOfMemoryError
        return pixels**2

    image = to_float(photo(size=(300, 200)))
    run = pipeline(FakeModel(frugal), working_size, mode="whole", tile=128).run
    result, record = run(Photo(image), np.float32)
    np.testing.assert_allclose(result.pixels, image**2, atol=1e-6)
    assert (record.mode, record.tile) == ("tiled-plain", 64)
    assert "out of memory" in record.notes[0]


@pytest.mark.parametrize("mode", ["whole", *MODES])
def test_a_dark_photo_is_not_flat(mode):
    gt = to_float(photo())
    dark = convert(gt / 100, np.uint16)
    result = pipeline(FakeModel(lambda pixels: pixels * 100), mode=mode)(dark)
    assert psnr(to_float(result), gt) > 55


def test_native_survives_a_checkpoint_and_the_command_line(weights, tmp_path):
    checkpoint = Checkpoint.read(weights)
    config = ModelConfig.parse(checkpoint.config.document() | {"working_size": "native"}, "test")
    replace(checkpoint, config=config).write(tmp_path / "native.safetensors")
    assert Checkpoint.read(tmp_path / "native.safetensors").config.resize_to is None

    image, settings = photo(size=(70, 50)), InferenceSettings(working_size="native")
    by_flag = candle_cli.load(weights, working_size="native")(image)
    np.testing.assert_array_equal(candle_cli.load(tmp_path / "native.safetensors")(image), by_flag)
    assert as_flags(settings.model_dump(exclude_defaults=True)) == ["--working-size", "native"]


@pytest.mark.parametrize(("copies", "mode"), [(1, "whole"), (100, "tiled-plain")])
def test_a_cpu_uses_tiles_before_the_system_would_kill_it(monkeypatch, copies, mode):
    monkeypatch.setattr("candle_cli.runtime.devices.main_memory", lambda: 200_000_000)
    model = FakeModel(lambda pixels: pixels.repeat(copies, 1, 1, 1)[:1])
    _, record = pipeline(model, "native", tile=256).run(Photo(photo(size=(600, 400))), np.uint8)
    assert record.mode == mode
    assert ((400, 600) in model.sizes) == (mode == "whole")
