import json
import os
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import pywt
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.ensemble.blend import Blend, blend_images
from candle_cli.imaging.arrays import to_float
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.writing import write_image
from candle_cli.inference.pipeline import Pipeline
from candle_cli.inference.settings import InferenceSettings
from candle_cli.metrics.fidelity import psnr
from candle_cli.storage.hashing import short_hash
from candle_cli.storage.records import RunRecord, TrainingRecord
from tests.support import photo, tinted, write_photos

NAMES = [f"{number}.png" for number in range(4)]


def blurred(image):
    return cv2.GaussianBlur(image, (0, 0), 2)


def cast(image):
    return cv2.add(image, (15, 0, -15))


def shaded(image):
    rows = np.arange(len(image))[:, None, None]
    return (image + 15 * np.sin(rows / 6)).astype(np.uint8)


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


@given(
    st.tuples(st.integers(1, 90), st.integers(1, 90)),
    st.sampled_from(["haar", "sym4", "db3", "bior2.2", "coif2"]),
    st.lists(st.floats(0, 1), min_size=2, max_size=6),
)
@example((2100, 301), "sym4", [1, 0, 0.5, 1])  # Several strips.
@pytest.mark.filterwarnings("ignore:Level value")
def test_a_band_blend_is_pywavelets(size, wavelet, shares):
    a, b = np.random.default_rng(0).integers(0, 256, (2, size[1], size[0], 3), np.uint8)
    low, *details = pywt.wavedec2(a - b.astype(float), wavelet, level=len(shares) - 1, axes=(0, 1))
    scaled = [tuple(w * np.array(d)) for w, d in zip(shares[1:], details, strict=True)]
    change = pywt.waverec2([shares[0] * low, *scaled], wavelet, axes=(0, 1))[: size[1], : size[0]]
    weights = np.array([shares, 1 - np.array(shares)])
    found = blend_images([a, b.astype(np.uint16) * 257], weights, wavelet)
    assert np.abs(found - (b + change).clip(0, 255)).max() <= 0.501


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ((75, 100), [1, 0.8, 0.4, 0.2]),
        ((102, 76), [1, 0.8, 0.4, 0.2]),
        ((400, 300), [1, 0.8, 0.4, 0.2, 0.2, 0.2]),
        ((200, 75), [1, 0.9, 0.6, 0.3, 0.2]),
        ((50, 38), [1, 0.8, 0.4]),
        ((4, 3), [1]),
    ],
)
def test_a_blends_bands_follow_the_scene(size, expected):
    shares = np.array([1, 0.8, 0.4, 0.2])
    members = [{"name": "a", "weights": list(shares)}, {"name": "b", "weights": list(1 - shares)}]
    np.testing.assert_allclose(Blend(size=(100, 75), members=members).matrix_at(size)[0], expected)


def test_a_blend_fitted_on_small_images_suits_large_ones(candle):
    write_photos("shaded", NAMES, (128, 96), shaded)
    candle("ensemble blur shaded -o fit --fit gt")
    small = candle("score fit gt --metrics psnr --json").json["mean"]["psnr"]
    for folder in ("gt", "blur", "shaded"):
        large = cv2.resize(result(f"{folder}/0.png"), (750, 562), interpolation=cv2.INTER_CUBIC)
        write_image(Path(f"large-{folder}/0.png"), large)
    unscaled = json.loads(Path("fit/blend.json").read_text()) | {"size": None}
    Path("pixels.json").write_text(json.dumps(unscaled))
    line = "ensemble large-blur large-shaded -o out --blend"
    assert "gives no size" in candle(line, "pixels.json").err
    in_pixels = psnr(result(), result("large-gt/0.png"))
    candle(line, "fit/blend.json")
    assert psnr(result(), result("large-gt/0.png")) > max(small - 2, in_pixels + 10)


def test_a_fitted_blend_beats_the_equal_one_by_5_db_on_new_images(candle):
    fit = candle("ensemble blur tint -o fit --fit gt --json").json["fit"]
    assert fit["chosen"] == "per_band"
    assert len(fit["psnr"]["members"]) == 2
    gt = photo(99, (150, 100))
    write_image(Path("a/new.png"), blurred(gt))
    write_image(Path("b/new.png"), cast(gt))
    candle("ensemble a b -o fitted --blend fit/blend.json")
    candle("ensemble a b -o equal")
    assert psnr(result("fitted/new.png"), gt) > psnr(result("equal/new.png"), gt) + 5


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
    pipeline = Pipeline(open_checkpoint(weights).build(torch.device("cpu")), InferenceSettings())
    exact = pipeline.run(Photo(result("tint/0.png")), np.float32)[0].pixels * 127.5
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


def test_an_earlier_runs_blend_file_goes_only_with_overwrite(candle):
    candle("ensemble blur tint -o out --fit gt")
    candle("ensemble blur tint -o out --blend out/blend.json")
    candle("ensemble blur tint -o out --fit gt")
    assert "blend.json" in candle("ensemble blur tint -o out", code=1).err
    candle("ensemble blur tint -o out --overwrite")
    assert sorted(os.listdir("out")) == [*NAMES, "candle-run.json"]


def test_truths_and_others_files_are_kept(candle):
    assert "never" in candle("ensemble blur tint -o gt --overwrite", code=1).err
    write_photos("mine", NAMES)
    assert "--overwrite" in candle("ensemble blur tint -o mine", code=1).err
    candle("ensemble blur tint -o mine --overwrite")


def test_the_record_holds_all_that_made_the_results(candle, weights):
    candle("ensemble tiny.safetensors blur -o first --inputs tint --tta flips --mode guided")
    candle("ensemble first blur -o out --report page.html")
    first = RunRecord.read_in(Path("out")).members[0]
    model, folder = first.members
    for settings in (first.settings, model.settings):
        assert (settings["tta"], settings["mode"]) == ("flips", "guided")
    assert (Path(model.weights_path), folder) == (weights, None)
    assert "3.png" in Path("page.html").read_text()


def test_a_member_of_weight_0_is_neither_run_nor_declared(candle, weights, monkeypatch):
    training = TrainingRecord(extra_data=True, used_test_inputs=True)
    replace(Checkpoint.read(weights), training=training).write(Path("extra.safetensors"))
    seconds = candle("infer tint -o a --weights tiny.safetensors --json").json["seconds_per_image"]
    monkeypatch.delattr(Pipeline, "run")
    candle(
        "ensemble extra.safetensors a blur -o out --inputs tint --weight=0 --weight=1 --weight=0"
    )
    readme = candle("package-submission out --json").json["readme"]
    assert (readme["extra_data"], readme["description"]) == (False, "")
    assert readme["runtime"] >= seconds
    np.testing.assert_array_equal(result(), result("a/0.png"))


@pytest.mark.usefixtures("weights")
def test_a_changed_member_is_named_and_its_record_is_not_trusted(candle):
    candle("infer tint -o a --weights tiny.safetensors")
    write_image(Path("a/2.png"), result("blur/2.png"))
    assert "2.png" in candle("ensemble a -o out", code=1).err
    candle("ensemble a -o out --allow changed-files")
    assert "--extra-data" in candle("package-submission out", code=1).err


@pytest.mark.usefixtures("weights")
def test_a_blend_fitted_on_synthetic_pairs_is_extra_data(candle):
    candle("synth gt -o made")
    candle("ensemble tiny.safetensors -o fit --inputs made/input --fit made/gt")
    candle("ensemble tiny.safetensors -o out --inputs tint --blend fit/blend.json")
    assert candle("package-submission out --json").json["readme"]["extra_data"] is True


def trained_on(weights, name, files):
    """Save the weights under another name, with a record of training on these ground truths."""
    training = TrainingRecord(trained_on=tuple(short_hash(Path("gt", file)) for file in files))
    replace(Checkpoint.read(weights), training=training).write(Path(f"{name}.safetensors"))


def test_a_blend_is_fitted_only_on_images_that_no_member_trained_on(candle, weights):
    trained_on(weights, "some", NAMES[:2])
    trained_on(weights, "all", NAMES)
    line = "ensemble blur {} --inputs tint --fit gt -o fit"
    assert "2 images, 2 folds" in candle(line.format("some.safetensors")).out
    candle("infer tint -o leaky --weights all.safetensors")
    for member in ("all.safetensors", "leaky"):
        assert "--allow trained-on" in candle(line.format(member), code=1).err
    assert "4 images" in candle(line.format("leaky"), "--allow", "trained-on").out
    applied = candle("ensemble blur tint -o out --blend fit/blend.json --json")
    assert applied.json["allowed"] == ["trained-on"]


def test_a_blend_is_applied_only_to_the_weights_that_it_was_fitted_for(candle, weights):
    for name, files in (("a", []), ("b", ["0.png"]), ("retrained", ["1.png"])):
        trained_on(weights, name, files)
    candle("ensemble a.safetensors b.safetensors --inputs tint --fit gt -o fit")
    line = "ensemble {}.safetensors {}.safetensors --inputs tint --blend fit/blend.json -o out"
    assert "another order" in candle(line.format("retrained", "a"), code=1).err
    assert "other-members" in candle(line.format("a", "retrained"), code=1).err
    candle(line.format("a", "retrained"), "--allow", "other-members")


def test_a_blend_file_and_a_page_name_no_home_folder(candle):
    candle("ensemble -o out --fit gt --report page.html", *map(os.path.abspath, ("blur", "tint")))
    assert all(os.getcwd() not in Path(n).read_text() for n in ("out/blend.json", "page.html"))


def test_members_pair_as_they_do_in_scoring(candle):
    write_photos("suffixed", [f"{number}_MyNet.png" for number in range(4)], (128, 96))
    for number in range(4):
        for role, folder in (("in", "tint"), ("out", "gt"), ("gt", "blur")):
            write_image(Path(f"triplets/{number}_{role}.png"), result(f"{folder}/{number}.png"))
    candle("ensemble gt suffixed triplets -o out")
    np.testing.assert_array_equal(result("out/2.png"), result("gt/2.png"))
