"""The conventions of papers on shadow removal and low light, against scikit-image and Pillow."""

import csv
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter
from scipy.ndimage import gaussian_filter
from skimage.color import rgb2lab
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from candle_cli import score
from candle_cli.imaging.arrays import convert
from candle_cli.imaging.writing import write_image
from tests.support import photo, tinted, write_photos

NAMES = ["0.png", "1.png"]
METRICS = "--metrics psnr,ssim,lab-mae"
SCORE = f"score data/test/input data/test/gt {METRICS}"
WINDOW = {"gaussian_weights": True, "sigma": 1.5, "use_sample_covariance": False}
PAIR = tinted(photo()), photo()
MASK = np.pad(np.ones((14, 25), bool), [(5, 13), (3, 20)])


@pytest.fixture(autouse=True)
def _folders(_isolated):
    write_photos("data/test/gt", NAMES)
    write_photos("data/test/input", NAMES, change=tinted)
    Path("masks").mkdir()
    for name in NAMES:
        Image.fromarray(MASK).convert("L").save(Path("masks", name))


def scikit_ssim(result, gt):
    return structural_similarity(gt, result, data_range=1, channel_axis=2, **WINDOW)


def matlab_ssim(a, b):
    """As MathWorks documents it. An RGB image is a volume, whose edges are repeated."""
    blur = partial(gaussian_filter, sigma=1.5, radius=5, mode="nearest")
    mean_a, mean_b = blur(a), blur(b)
    variances = blur(a * a) - mean_a**2 + blur(b * b) - mean_b**2
    luminance = (2 * mean_a * mean_b + 1e-4) / (mean_a**2 + mean_b**2 + 1e-4)
    return (luminance * (2 * (blur(a * b) - mean_a * mean_b) + 9e-4) / (variances + 9e-4)).mean()


def expected(result, gt, region=None, ssim=scikit_ssim):
    result, gt = result / 255, gt / 255
    lab_errors = np.abs(rgb2lab(result) - rgb2lab(gt)).sum(2)
    if region is not None:
        result, gt = result * region[..., None], gt * region[..., None]
        lab_errors = lab_errors[region]
    return pytest.approx(
        [
            peak_signal_noise_ratio(gt, result, data_range=1),
            ssim(result, gt),
            lab_errors.mean(),
        ],
        abs=1e-4,
    )


def values(row, prefix=""):
    return [row[prefix + name] for name in ("psnr", "ssim", "lab-mae")]


def at_256(image):
    return np.array(Image.fromarray(image).resize((256, 256), Image.Resampling.BICUBIC))


def test_lab_mae_is_scikit_images(candle):
    assert values(candle(f"{SCORE} --json").json["images"][0]) == expected(*PAIR)


def test_the_shadow_protocol_resizes_as_pillow_does_and_has_matlabs_ssim(candle):
    gt = photo(0, (600, 300))  # Shrinking shows whether there is antialiasing.
    write_image(Path("data/test/gt/0.png"), gt)
    row = candle(f"{SCORE} --protocol shadow --json").json["images"][0]
    assert values(row) == expected(at_256(PAIR[0]), at_256(gt), ssim=matlab_ssim)

    write_image(Path("data/test/gt/0.png"), convert(gt, np.uint16))
    deep = candle(f"{SCORE} --protocol shadow --json").json["images"][0]
    assert deep["psnr"] == pytest.approx(row["psnr"], abs=0.01)


def test_gt_mean_scales_by_luma_and_clips(candle):
    result = PAIR[0] // 3
    result[:4] = 250
    write_image(Path("data/test/input/0.png"), result)
    write_image(Path("data/test/input/1.png"), np.zeros_like(result))
    own, wanted = ((image @ [0.299, 0.587, 0.114]).mean() for image in (result, photo()))
    rows = candle(f"{SCORE} --gt-mean --json").json["images"]
    assert values(rows[0]) == expected((result * (wanted / own)).clip(0, 255), photo())
    assert values(rows[1]) == expected(np.zeros_like(result), photo(1))


def test_regions_are_zeroed_for_psnr_and_ssim_and_selected_for_lab(candle):
    row = candle(f"{SCORE} --masks masks --json").json["images"][0]
    assert values(row) == expected(*PAIR)
    assert values(row, "shadow/") == expected(*PAIR, MASK)
    assert values(row, "non-shadow/") == expected(*PAIR, ~MASK)

    row = candle(f"{SCORE} --masks masks --protocol shadow --crop-border 9 --json").json
    resized = *map(at_256, PAIR), at_256(MASK * np.uint8(255)) > 0
    assert values(row["images"][0], "shadow/") == expected(
        *(x[9:-9, 9:-9] for x in resized), matlab_ssim
    )


def test_the_pooled_lab_error_weighs_each_pixel_of_a_region_alike(candle):
    masks = [MASK, np.pad(np.ones((2, 3), bool), [(0, 30), (0, 45)])]
    Image.fromarray(masks[1]).save("masks/1.png")
    errors = [np.abs(rgb2lab(tinted(photo(n))) - rgb2lab(photo(n))).sum(2) for n in range(2)]
    means = candle(f"{SCORE} --masks masks --json").json["mean"]
    for region, inside in (("shadow", np.array(masks)), ("non-shadow", ~np.array(masks))):
        assert means[f"{region}-pooled/lab-mae"] == pytest.approx(np.array(errors)[inside].mean())
    assert "  shadow-pooled" in candle(f"{SCORE} --masks masks --report page.html").out


def test_the_rln2_protocol_resizes_an_input_before_the_network_sees_it(candle):
    Path("probe.py").write_text(
        "import torch\nclass Net(torch.nn.Conv2d):\n    def forward(self, image):\n"
        "        return image * (image.shape[2:] == (1080, 1440))"
    )
    torch.save(torch.nn.Conv2d(1, 1, 1).state_dict(), "w.pth")
    sizes = "--arg in_channels=1 --arg out_channels=1 --arg kernel_size=1"
    candle(f"import w.pth -o probe.safetensors --network probe.py:Net {sizes}")
    line = "evaluate probe.safetensors --code probe.py --data data --split test --metrics psnr"
    found = candle(f"{line} --protocol rln2 --json").json
    assert found["rows"][0]["mean"] == found["inputs"]


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("{}.png", Image.fromarray(MASK)),
        ("{}.png", Image.fromarray(MASK.astype(np.uint8))),
        ("{}.png", Image.fromarray(MASK * np.uint16(65535))),
        ("{}.png", Image.fromarray(MASK[..., None] * np.uint8([128, 0, 0])).convert("P")),
        ("{}_mask.png", Image.fromarray(MASK).convert("RGB")),
        ("{}.png", Image.fromarray(MASK * np.uint8(255)).filter(ImageFilter.BoxBlur(0.3))),
        ("{}.png", Image.fromarray(MASK).convert("RGBA")),
        ("{}.png", Image.fromarray(np.dstack([MASK | True] * 3 + [MASK]) * np.uint8(255))),
        ("{}.png", Image.fromarray(np.dstack([MASK & False] * 3 + [MASK]) * np.uint8(255))),
        ("{}.jpg", Image.fromarray(MASK).convert("L")),
    ],
)
def test_a_mask_may_be_saved_in_any_usual_way(candle, name, image):
    Path("saved").mkdir()
    for number in range(2):
        image.save(Path("saved", name.format(number)))
    row = candle(f"{SCORE} --masks saved --json").json["images"][0]
    assert values(row, "shadow/") == expected(*PAIR, MASK)


@pytest.mark.parametrize("level", [0, 2])
def test_an_image_without_shadow_is_left_out_of_that_mean(candle, level):
    Image.fromarray(MASK * np.uint8(level)).save("masks/1.png")
    scores = candle(f"{SCORE} --masks masks --json").json
    assert scores["images"][1]["shadow/psnr"] is None
    assert values(scores["mean"], "shadow/") == expected(*PAIR, MASK)


@pytest.mark.parametrize(
    "command", [SCORE, f"evaluate data/test/input --data data --split test {METRICS}"]
)
def test_a_photo_or_a_missing_or_mis_sized_mask_is_named(candle, command):
    assert "holds photos" in candle(f"{command} --masks data/test/gt", code=1).err
    Image.new("L", (24, 16)).save("masks/1.png")
    for protocol in ("ntire", "shadow"):
        error = candle(f"{command} --masks masks --protocol {protocol}", code=1).err
        assert f"{Path('masks/1.png')} is 24×16" in error
    Path("masks/1.png").unlink()
    error = candle(f"{command} --masks masks", code=1).err
    assert re.search("masks lacks 1 image: .*1.png", error)


def test_every_convention_is_printed_and_is_the_same_in_score_evaluate_and_python(candle):
    flags = "--protocol shadow --gt-mean --masks masks --luma --crop-border 2"
    evaluate = f"evaluate data/test/input --data data --split test {METRICS} {flags}"
    scores = candle(f"{SCORE} {flags} --json").json
    ranking = candle(f"{evaluate} --json").json
    assert ranking["rows"][0]["mean"] == ranking["inputs"] == scores["mean"]
    options = {"protocol": "shadow", "gt_mean": True, "masks": "masks", "luma": True}
    folders = "data/test/input", "data/test/gt"
    assert score(*folders, metrics="psnr,ssim,lab-mae", crop_border=2, **options) == scores

    for command in (f"{SCORE} {flags} --csv scores.csv", evaluate):
        heading, *lines = candle(command).out.splitlines()
        assert all(word in heading for word in ("256×256", "GT-mean", "masks", "luma", "2 px"))
        assert lines[2].split()[:2] == ["shadow", f"{scores['mean']['shadow/psnr']:.3f}"]
        assert lines[3].split()[0] == "non-shadow"
    with open("scores.csv", encoding="utf-8") as file:
        assert next(csv.DictReader(file))["protocol"] == "shadow+luma+crop2+gt-mean"
