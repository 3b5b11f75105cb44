import csv
import shutil
from pathlib import Path

import cv2
import numpy as np
import pytest
from skimage.color import rgb2ycbcr
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from candle_cli import score
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.writing import write_image
from tests.profiles import DISPLAY_P3, in_display_p3
from tests.support import photo, tinted, write_photos

NAMES = ["0.png", "1.png", "2.png"]
SCORE = "score pred gt --metrics psnr,ssim"


@pytest.fixture(autouse=True)
def _folders(_isolated):
    write_photos("gt", NAMES)
    write_photos("pred", NAMES, change=tinted)


def test_json_follows_the_contract(candle):
    scores = candle(f"{SCORE} --json").json
    expected = [peak_signal_noise_ratio(photo(n), tinted(photo(n))) for n in range(3)]
    assert (scores["protocol"]["name"], scores["count"]) == ("ntire", 3)
    assert [row["name"] for row in scores["images"]] == NAMES
    assert [row["psnr"] for row in scores["images"]] == pytest.approx(expected)
    assert scores["mean"]["psnr"] == pytest.approx(sum(expected) / 3)
    assert list(scores["mean"]) == ["psnr", "ssim"]


def test_an_infinite_psnr_is_null(candle):
    mean = candle("score gt gt --metrics psnr,ssim --json").json["mean"]
    assert (mean["psnr"], mean["ssim"]) == (None, pytest.approx(1))


def test_the_protocol_and_the_count_are_printed(candle):
    assert "3 images, protocol candle" in candle(f"{SCORE} --protocol candle").out


def test_equal_counts_with_other_names_are_not_paired_in_order(candle):
    Path("pred/2.png").rename("pred/9.png")
    error = candle(SCORE, code=1).err
    assert "9.png" in error
    assert "2.png" in error


def test_a_missing_prediction_is_an_error_unless_allowed(candle):
    Path("pred/2.png").unlink()
    assert "2.png" in candle(SCORE, code=1).err
    assert candle(f"{SCORE} --partial --json").json["count"] == 2


def test_unequal_sizes_are_an_error_unless_the_protocol_resizes(candle):
    small = photo(0, (24, 16))
    write_image(Path("pred/0.png"), small)
    assert "24×16" in candle(SCORE, code=1).err
    row = candle("score pred gt --metrics psnr --protocol rln2 --json").json["images"][0]
    pair = [cv2.resize(x, (1440, 1080), interpolation=cv2.INTER_LANCZOS4) for x in (small, photo())]
    assert row["psnr"] == pytest.approx(peak_signal_noise_ratio(*pair))


@pytest.mark.parametrize(
    ("prediction", "gt"),
    [
        ("10/10_14_IN.png", "10_GT.png"),
        ("10_1_SH_IN.png", "10_GT.png"),
        ("10_14_IN.png", "10_14_GT.png"),
        ("10_14_IN.png", "10.png"),
        ("10_in.png", "10_gt.png"),
        ("10_input.png", "10_gt.tif"),
        ("10-3.png", "10-3.png"),
    ],
)
def test_every_naming_finds_its_ground_truth(candle, prediction, gt):
    write_photos("a", [prediction, prediction.replace("10", "1")])
    write_photos("b", [gt, gt.replace("10", "1")])
    assert candle("score a b --metrics ssim --json").json["mean"]["ssim"] == pytest.approx(1)


def test_a_zip_scores_as_its_folder(candle):
    shutil.make_archive("entry", "zip", "pred")
    assert (
        candle("score entry.zip gt --metrics psnr,ssim --json").json
        == candle(f"{SCORE} --json").json
    )


def test_inputs_against_and_track(candle):
    write_photos("other", NAMES, change=lambda image: tinted(image, (1, 0.9, 0.9)))
    flags = "--inputs other --against other --track color"
    scores = candle(f"{SCORE} {flags} --json").json
    gap = scores["difference"]["psnr"]
    assert gap["mean"] == pytest.approx(scores["mean"]["psnr"] - scores["inputs"]["mean"]["psnr"])
    assert gap["low"] < gap["mean"] < gap["high"] < 0
    assert scores["track"]["ranks"]["ssim"] == 1
    assert "other images" in candle(f"{SCORE} {flags}").out


def test_color_and_colour_give_the_same_document(candle):
    american, british = (
        candle(f"score pred gt --metrics psnr,{word} --track {word} --json").json
        for word in ("color", "colour")
    )
    assert american == british == score("pred", "gt", metrics="psnr,color", track="colour")
    assert british["track"]["name"] == "color"
    assert british["mean"]["colour"] > 5


def test_a_file_name_stays_text_in_the_csv(candle):
    for folder in ("pred", "gt"):
        Path(folder, "0.png").rename(Path(folder, '=SUM(1,"é").png'))
    candle(f"{SCORE} --csv scores.csv")
    with open("scores.csv", encoding="utf-8-sig") as file:
        names = [row["name"] for row in csv.DictReader(file)]
    assert names == ["1.png", "2.png", '\'=SUM(1,"é").png']


@pytest.mark.usefixtures("offline")
def test_missing_metric_weights_are_said_or_refused(candle):
    ran = candle("score pred gt --json")
    assert ran.json["mean"]["lpips"] is None
    assert ran.json["mean"]["psnr"] > 0
    assert "--metric-weights" in ran.err
    assert "cannot compute lpips" in candle("score pred gt --metrics lpips", code=1).err


@pytest.mark.usefixtures("metric_weights")
def test_fid_needs_two_images_and_takes_mixed_sizes(candle):
    ran = candle("score pred/0.png gt/0.png --json")
    assert ran.json["mean"]["fid"] is None
    assert "at least 2" in ran.err
    write_image(Path("gt/3.png"), photo(3, (40, 70)))
    assert candle("score gt gt --metrics fid --json").json["mean"]["fid"] == 0


def test_another_network_is_never_taken_for_alexnet(candle, weights):
    weights.rename("alexnet.safetensors")
    assert "AlexNet" in candle("score pred gt --metrics lpips --metric-weights .", code=1).err


OWN_METRICS = """
import numpy as np

def mae(result, gt):
    result -= gt
    return np.abs(result).mean()

def closeness(result, gt):
    return 1 - np.abs(result - gt).mean()

closeness.higher_is_better = True

def psnr(result, gt):
    return result - gt

def broken(result, gt):
    return 1 / 0
"""


def test_the_users_functions_are_metrics(candle):
    Path("My Metric.py").write_text(OWN_METRICS)
    flags = ("--metrics", "My Metric.py:mae,PSNR,My Metric.py:closeness", "--against", "gt")
    mean = candle("score pred gt --json", *flags).json["mean"]
    error = np.mean([np.abs(photo(n) / 255 - tinted(photo(n)) / 255) for n in range(3)])
    assert (mean["mae"], mean["closeness"]) == pytest.approx((error, 1 - error))
    lines = candle("score pred gt", *flags).out.splitlines()
    assert [line.split()[-2:] for line in lines[-4:-2]] == [["0", "3"]] * 2  # Worse in all three.


@pytest.mark.parametrize(
    ("name", "code", "words"),
    [
        ("m.py:psnr", 1, "own_psnr must return one number, not ndarray of shape (32, 48, 3)"),
        ("m.py:broken", 1, "m.py, line 17"),
        ("m.py:absent", 1, "no class or function called absent"),
        ("mae", 2, "mae is not a metric"),
    ],
)
def test_a_faulty_metric_is_named(candle, name, code, words):
    Path("m.py").write_text(OWN_METRICS)
    assert words in candle(f"score pred gt --metrics psnr,{name}", code=code).err


def test_the_library_returns_the_commands_document(candle):
    document = score("pred", Path("gt"), metrics=["psnr", "ssim"], against="gt", track="white")
    assert document == candle(f"{SCORE} --against gt --track white --json").json
    assert score("pred", "gt", metrics=[lambda a, b: 2])["mean"]["<lambda>"] == 2


def test_every_run_given_to_against_is_compared(candle):
    write_photos("b", NAMES, change=lambda image: tinted(image, (1, 0.9, 0.9)))
    write_photos("c", NAMES, change=lambda image: tinted(image, (1, 0.2, 0.2)))
    both = candle(f"{SCORE} --against b --against c --json").json
    for comparison, run in zip(both["comparisons"], "bc", strict=True):
        alone = candle(f"{SCORE} --against {run} --json").json
        assert comparison | alone["against"] | {"location": run} == comparison
        corrected, single = comparison["difference"]["psnr"], alone["difference"]["psnr"]
        assert corrected["mean"] == single["mean"]
        assert corrected["low"] < single["low"] < single["high"] < corrected["high"]
    assert both["difference"] == both["comparisons"][0]["difference"]
    assert both["against"]["mean"] == both["comparisons"][0]["mean"]
    assert candle(f"{SCORE} --against b --against c").out.count("pred minus") == 2


def test_luma_and_a_cropped_border_are_scikit_images(candle):
    a, b = (rgb2ycbcr(x)[4:-4, 4:-4, 0] for x in (tinted(photo()), photo()))
    window = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
    row = candle(f"{SCORE} --luma --crop-border 4 --json").json["images"][0]
    assert row["psnr"] == pytest.approx(peak_signal_noise_ratio(a, b, data_range=255), abs=1e-4)
    expected = structural_similarity(a, b, data_range=255, **window)
    assert row["ssim"] == pytest.approx(expected, abs=1e-5)
    heading = candle(f"{SCORE} --luma --crop-border 4").out.splitlines()[0]
    assert "luma" in heading
    assert "4 px cropped" in heading
    assert "11 px a side" in candle(f"{SCORE} --crop-border 12", code=1).err
    assert "leaves nothing" in candle(f"{SCORE} --crop-border 16", code=1).err


def test_results_beside_their_inputs_and_ground_truth_are_the_ones_scored(candle):
    for ending, change in (("in", np.zeros_like), ("out", tinted), ("gt", np.copy)):
        write_photos("saved", [f"{n}_{ending}.png" for n in range(3)], change=change)
    for gt in ("gt", "saved"):
        ran = candle(f"score saved {gt} --inputs saved --metrics psnr,ssim --json")
        assert ran.json["mean"] == candle(f"{SCORE} --json").json["mean"]
        assert ran.json["inputs"]["mean"]["psnr"] < 8
        assert "0_out.png" in ran.err
    Path("saved/1_out.png").unlink()
    assert "1.png" in candle("score saved gt", code=1).err


def test_a_tag_after_the_name_pairs_for_every_flag(candle):
    write_photos("ours", [f"{n}_MyNet.png" for n in range(3)], change=tinted)
    write_photos("theirs", [f"{n}_Other.png" for n in range(3)], change=tinted)
    ran = candle("score ours gt --inputs pred --against theirs --metrics psnr --json")
    assert ran.json["images"][1]["gt"] == "1.png"
    assert ran.json["mean"] == ran.json["inputs"]["mean"] == ran.json["against"]["mean"]
    assert "0_MyNet.png with" in ran.err
    write_photos("ours", NAMES)
    write_photos("two", [f"{n}_{ending}.png" for n in range(3) for ending in ("out", "pred")])
    for folder in ("ours", "two"):
        assert "either may be the result" in candle(f"score {folder} gt", code=1).err


def test_a_missing_ground_truth_is_not_taken_from_another_scene_folder(candle):
    for side in ("a", "b"):
        write_photos(side, [f"{room}/{name}" for room in ("hall", "kitchen") for name in NAMES])
    Path("b/hall/2.png").unlink()
    assert str(Path("hall/2.png")) in candle("score a b", code=1).err


def test_a_result_is_scored_in_the_profile_of_its_ground_truth(candle):
    for name, pixels in (("wide", in_display_p3(photo())), ("flat", photo()), ("off", photo() - 9)):
        profile = None if name == "flat" else DISPLAY_P3
        write_image(Path(name, "0.png"), Photo(pixels, profile=profile))
    write_image(Path("stored/0.png"), Photo(photo(), profile=DISPLAY_P3))

    def psnr_of(folders):
        return candle(f"score {folders} --metrics psnr --json").json["mean"]["psnr"]

    assert min(psnr_of("wide flat"), psnr_of("flat wide")) > 48
    assert psnr_of("off stored") == pytest.approx(20 * np.log10(255 / 9))


@pytest.mark.usefixtures("weights")
def test_two_runs_in_one_folder_are_refused(candle):
    candle("infer pred -o out --weights tiny.safetensors")
    candle("infer pred -o out/tta --weights tiny.safetensors --mode resize")
    write_photos("pred/again", NAMES)  # Another program leaves no record.
    for folder in ("out", "pred"):
        assert "results of two runs" in candle(f"score {folder} gt", code=1).err
    assert candle("score out/tta gt --metrics psnr --json").json["count"] == 3


@pytest.mark.usefixtures("weights")
def test_results_made_from_other_inputs_are_refused_for_every_run(candle):
    write_photos("input", NAMES, change=np.flipud)  # It lies beside the ground truth.
    candle("infer input -o out --weights tiny.safetensors")
    lines = ("out gt --inputs input", "out gt", "pred gt --against out")
    for line in lines:
        assert candle(f"score {line} --metrics psnr").err == ""
    write_image(Path("input/1.png"), photo(7))
    for line in lines:
        assert "--allow other-inputs" in candle(f"score {line} --metrics psnr", code=1).err


@pytest.mark.usefixtures("weights")
def test_a_failed_image_is_not_left_out_of_the_mean_although_its_ground_truth_is_used(candle):
    write_photos("shared", ["0_GT.png"])
    write_photos("in", ["0_1_IN.png", "0_2_IN.png"])
    Path("in/0_2_IN.png").write_bytes(b"cut off")
    candle("infer in -o out --weights tiny.safetensors", code=1)
    assert "0_2_IN.png" in candle("score out shared --metrics psnr", code=1).err
    assert candle("score out shared --metrics psnr --partial --json").json["count"] == 1


@pytest.mark.usefixtures("weights")
def test_inputs_are_not_taken_as_ground_truth(candle):
    write_photos(
        "mixed", [f"{n}_{role}.png" for n in range(2) for role in ("shadow", "shadow_free")]
    )
    candle("infer mixed -o out --weights tiny.safetensors")
    assert "inputs and ground truth" in candle("score out mixed --metrics psnr", code=1).err


def test_the_csv_file_replaces_only_an_earlier_one(candle, weights):
    candle(f"{SCORE} --csv scores.csv")
    candle("score pred gt --metrics colour --csv scores.csv")
    assert Path("scores.csv").read_text().startswith("name,colour,")
    Path("mine.csv").write_text("name,psnr\nours,30\n")
    for path in (weights, Path("mine.csv")):
        before = path.read_bytes()
        assert "not an earlier output" in candle(f"{SCORE} --csv", path, code=1).err
        assert path.read_bytes() == before
    candle(f"{SCORE} --csv mine.csv --overwrite")
    assert "ours" not in Path("mine.csv").read_text()
