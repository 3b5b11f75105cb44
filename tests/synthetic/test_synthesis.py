import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.ndimage
from hypothesis import given
from hypothesis import strategies as st

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.data.dataset import find_data_set
from candle_cli.data.manifest import Marker
from candle_cli.data.pairs import without_held_out
from candle_cli.imaging.arrays import convert, resize, size_of
from candle_cli.imaging.color import mean_saturation, to_linear, to_srgb
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.sizes import scaled_size
from candle_cli.imaging.writing import write_image
from candle_cli.metrics.fidelity import colour_error, psnr
from candle_cli.storage.hashing import file_hash
from candle_cli.synthetic import camera
from candle_cli.synthetic.captures import find_captures
from candle_cli.synthetic.lamps import LightMix
from candle_cli.synthetic.relief import Relief
from candle_cli.synthetic.scenes import ShadowedScene, ShotScene, photograph, scene_from
from candle_cli.synthetic.staging import stage
from candle_cli.synthetic.synth import LIGHTS
from candle_cli.training.relit import RelitSource
from tests.support import TINY_RECIPE, photo, tinted, write_photos

FIXTURES = Path(__file__).parents[1] / "fixtures"
NAMES = ["a.png", "b.jpg", "c.png"]


def hashes(folder):
    return {path.name: file_hash(path) for path in Path(folder, "input").iterdir()}


def test_a_wall_casts_a_shadow_as_long_as_it_is_high_at_45_degrees():
    height = np.zeros((8, 64), np.float32)
    height[:, 40:44] = 10
    seen = Relief(height).visibility(np.array([1, 0, 1]) / np.sqrt(2), softness=0.1)[4]
    assert np.flatnonzero(seen < 0.5).tolist() == list(range(31, 40))


def test_shots_add_in_linear_light():
    shot = to_linear(photo())
    colours = np.float32([[1, 0, 0], [0, 0.5, 0.25]])
    lit = ShotScene(shot, [shot, shot]).under(colours, 0, np.random.default_rng(0))
    np.testing.assert_allclose(lit, shot * [1, 0.5, 0.25], atol=1e-6)


def test_a_white_lit_pair_keeps_its_real_shading():
    gt = to_linear(photo())
    shadowed = gt * np.where(np.arange(48) < 20, 0.2, 1)[:, None].astype(np.float32)
    scene, rng = ShadowedScene(gt, shadowed), np.random.default_rng(0)
    np.testing.assert_allclose(
        scene.under(np.ones((2, 3), np.float32), 0, rng), shadowed, atol=1e-3
    )
    ratio = scene.under(np.float32([[1, 0.1, 0.1], [0.1, 0.1, 1]]), 0, rng) / shadowed
    assert ratio[:, :15, 2].mean() < 0.5 * ratio[:, 25:, 2].mean()


@given(st.integers(0, 10**6), st.integers(1, 60), st.integers(1, 60), st.integers(0, 2))
def test_any_scene_of_any_size_can_be_photographed(seed, width, height, shots):
    rng, gt = np.random.default_rng(seed), to_linear(photo(seed, (width, height)))
    lighting = LightMix(sunlit=0.3).draw(rng)
    with np.errstate(invalid="raise"):
        image = photograph(scene_from(gt, [gt / 2] * shots, rng), lighting, rng)
    assert (image.shape, image.dtype) == (gt.shape, np.uint8)


def only(kind):
    return LightMix(**dict.fromkeys(LightMix().shares, 0) | {kind: 1})


def samples(kind, count=30):
    write_photos("photos", NAMES, change=lambda image: convert(image * np.float32(0.0028), "uint8"))
    source = RelitSource(find_captures(Path("photos")), (32, 32), only(kind))
    return [source.crop(0, 32, np.random.default_rng(seed)) for seed in range(count)]


def test_an_evenly_lit_dark_photo_is_its_own_ground_truth():
    pairs = samples("even")
    assert np.median([psnr(pair.input, pair.gt) for pair in pairs]) > 50
    assert np.median([camera.white_level(to_linear(pair.gt)) for pair in pairs]) < 0.5


def test_under_coloured_lamps_the_ground_truth_has_a_standard_exposure():
    levels = [camera.white_level(to_linear(pair.gt)) for pair in samples("coloured")]
    assert np.median(levels) == pytest.approx(camera.GT_LEVEL, abs=0.01)


def test_under_white_lamps_alone_a_dim_ground_truth_is_brightened():
    levels = [camera.white_level(to_linear(pair.gt)) for pair in samples("white")]
    assert np.median(levels) == pytest.approx(0.7, abs=0.01)


def test_the_meter_reads_the_lit_part_whatever_the_shadow():
    gt = to_linear(photo(0, (64, 64)))
    light = gt * np.float32([2, 1, 0.5])
    light[:, :24] *= 0.1
    np.testing.assert_allclose(camera.gain_where_lit(light, gt), [0.5, 1, 2], rtol=0.03)


@pytest.mark.parametrize(("highlight", "gain"), [(0.1, 5), (0.15, 0.5 / 0.105), (0.8, 1.25)])
def test_the_meter_matches_the_mean_until_highlights_are_a_stop_too_bright(highlight, gain):
    gt = np.full((20, 20, 3), 0.5, np.float32)
    light = gt * np.array([0.2, 0.1, 0], np.float32)
    light[:2, :, 0] = highlight
    assert camera.metered_gain(light, gt) == pytest.approx(gain, rel=1e-4)


@given(st.integers(0, 10**6))
def test_the_tone_curve_changes_nothing_that_is_lit_as_in_the_ground_truth(seed):
    gt = to_linear(photo(seed, (32, 32)))
    curved, plain = (
        camera.develop(gt, gt, np.random.default_rng(seed), curve_probability=odds)
        for odds in (1, 0)
    )
    assert psnr(curved, plain) > 50
    assert psnr(plain, to_srgb(gt)) > 25


def test_the_tone_curve_makes_a_shadow_deeper_on_dark_cloth_than_on_white_paper():
    gt = np.float32([0.1, 0.8]).repeat(3 * 16 * 16).reshape(32, 16, 3)
    left = (
        to_linear(camera.develop(0.3 * gt, gt, np.random.default_rng(0), curve_probability=1)) / gt
    )
    assert left[:16].mean() < 0.85 * left[16:].mean()


def test_the_tone_curve_neither_crushes_a_dark_shadow_nor_clips_overexposed_paper():
    gt = np.float32([0.006, 0.75]).repeat(3 * 16 * 16).reshape(32, 16, 3)
    light = gt * np.float32([0.08, 1.6]).repeat(16)[:, None, None]
    images = [
        camera.develop(light, gt, np.random.default_rng(seed), curve_probability=1)
        for seed in range(21)
    ]
    assert np.median([image[:16].mean() for image in images]) >= 1
    assert 230 < np.median([image[16:].mean() for image in images]) < 250


def test_a_photo_on_black_is_one_object_and_not_scraps():
    scraps = np.full((64, 64, 3), 0.5, np.float32)
    for corner in (8, 24, 40):
        scraps[corner : corner + 12, 8:56] = (0.8, 0.1, 0.1)
    scenes = [stage(scraps, np.random.default_rng(seed)) for seed in range(60)]
    on_black = [scene.gt.max(2) > 0.1 for scene in scenes if scene.gt[0, 0].max() < 0.1]
    assert np.median([scipy.ndimage.label(mask)[1] for mask in on_black]) == 1


def test_some_objects_on_black_are_coloured_and_have_nothing_white():
    grey = np.full((32, 32, 3), 0.5, np.float32)
    scenes = [stage(grey, np.random.default_rng(seed)) for seed in range(200)]
    coloured = [scene.gt for scene in scenes if mean_saturation(scene.gt[16:17, 16:17]) > 0.25]
    assert 8 <= len(coloured) <= 30
    assert all(gt[0, 0].max() < 0.05 for gt in coloured)


def test_synth_is_seeded_and_keeps_the_gt(candle):
    write_photos("photos", NAMES)
    for folder, seed in (("one", 1), ("again", 1), ("other", 2)):
        candle(f"synth photos -o {folder} --count 5 --seed {seed}")
    assert len(hashes("one")) == 5
    assert hashes("one") == hashes("again")
    assert not set(hashes("one").values()) & set(hashes("other").values())
    name = next(Path("one/gt").glob("0000_*")).name
    np.testing.assert_array_equal(read_image(Path("one/gt", name)), photo())
    assert colour_error(read_image(Path("one/input", name)), photo()) > 5
    first_gt = read_image(next(Path("one/gt").glob("*_00000.png")))
    cell = resize(first_gt, scaled_size(size_of(first_gt), 256 / first_gt.shape[1]))
    sheet = read_image(Path("one/contact-sheet.png"))
    np.testing.assert_array_equal(sheet[20 : 20 + len(cell), 260:516], cell)
    assert "other data or settings" in candle("synth photos -o one --seed 2", code=1).err


@pytest.mark.parametrize("spelling", ["colored", "colour", "color"])
def test_every_spelling_of_coloured_is_the_same_setting(candle, spelling):
    write_photos("photos", NAMES)
    candle(f"synth photos -o out --count 1 --light {spelling}")
    assert Marker.read(Path("out/candle-synth.json")).settings["light"] == "coloured"


def test_photos_pairs_and_shots_are_told_apart(data):
    write_photos("photos/trip", NAMES)
    for scene in range(2):
        for lamp, level in enumerate((0.5, 0.9)):
            write_image(
                Path(f"shots/{scene}/{lamp}.png"), tinted(photo(scene, (128, 128)), [level] * 3)
            )
    for folder, kind in (("photos", "photos"), (data, "pairs"), ("shots", "shots")):
        assert {capture.kind for capture in find_captures(Path(folder))} == {kind}


def test_training_on_synthetic_pairs_counts_as_extra_data(candle):
    write_photos("photos", NAMES)
    Path("tiny.toml").write_text(TINY_RECIPE)
    candle("synth photos -o made")
    candle("prepare made -o ready --size 48x32")
    candle("train ready -o run --recipe tiny.toml")
    assert Checkpoint.read(Path("run/last.safetensors")).training.extra_data


def test_a_second_run_leaves_what_a_fresh_run_would(candle):
    write_photos("photos", NAMES)
    candle("synth photos -o used --count 8")
    for name in NAMES:
        write_image(Path("photos", name), photo(9))
    for folder in ("used", "fresh"):
        candle(f"synth photos -o {folder} --count 2")
    assert hashes("used") == hashes("fresh")
    assert len(list(Path("used/gt").iterdir())) == 2


def test_a_folder_of_version_1_loses_no_file(candle):
    write_photos("photos", NAMES)
    write_photos("old", ["input/0000_00007.png", "gt/0000_00007.png", "input/mine.png"])
    shutil.copy(FIXTURES / "v1/candle-synth.json", "old")
    before = hashes("old")
    assert "other data" in candle("synth photos -o old --material photos --seed 5", code=1).err
    error = candle("synth photos -o old --material photos --count 1", code=1).err
    assert "choose another folder" in error
    assert hashes("old") == before


@pytest.mark.parametrize("command", ["synth", "render"])
@pytest.mark.parametrize(("flag", "limit"), [("--count", 10**6), ("--seed", 2**64 - 1)])
def test_absurd_numbers_are_refused_with_their_limit(candle, command, flag, limit):
    assert f" {limit}\n" in candle(f"{command} photos -o out {flag} {10**30}", code=2).err


def test_a_relit_copy_of_a_held_out_scene_is_known(candle, data):
    candle("synth data -o relit --count 8")
    training, held_out = find_data_set(data).for_training(0.25)
    relit = find_data_set(Path("relit")).splits["train"]
    _, kept = without_held_out([(training, held_out), (relit, [])])
    assert (len(relit), len(kept)) == (8, 6)


def test_a_mark_of_version_2_opens():
    assert Marker.read(FIXTURES / "v2/candle-synth.json").origins["0000"].scene == "a"


def test_coloured_light_empties_a_channel_as_the_challenges_does():
    """In two of the challenge's inputs, 44% and 68% of the lit pixels have an empty channel."""

    def emptied(mix, seed):
        rng = np.random.default_rng(seed)
        image = photograph(scene_from(to_linear(photo(seed)), [], rng), mix.draw(rng), rng)
        return (image.min(2) <= 8)[image.max(2) > 40].mean()

    in_gamut = LIGHTS["coloured"].model_copy(update={"led": 0})
    assert 0.35 < np.mean([emptied(LIGHTS["coloured"], seed) for seed in range(60)]) < 0.75
    assert np.mean([emptied(in_gamut, seed) for seed in range(60)]) < 0.15


def test_colourful_samples_come_more_often_when_asked_for():
    write_image(Path("photos/grey.png"), np.full((32, 32, 3), 150, np.uint8))
    write_image(Path("photos/orange.png"), np.full((32, 32, 3), (220, 120, 30), np.uint8))

    def saturation(share):
        source = RelitSource(find_captures(Path("photos")), (16, 16), LightMix(), colourful=share)
        gts = (source.crop(0, 16, np.random.default_rng(seed)).gt for seed in range(100))
        return np.mean([mean_saturation(to_linear(gt)) for gt in gts])

    assert saturation(1) > saturation(0) + 0.1
