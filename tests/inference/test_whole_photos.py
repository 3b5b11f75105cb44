"""A photo comes back with its depth, alpha, colours and tags, and only in its own result."""

import base64
import json
import os
import re
import zipfile
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch

import candle_cli
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import convert
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.reading import decode, decode_photo, read_header, read_photo
from candle_cli.imaging.writing import write_image
from candle_cli.metrics.fidelity import psnr
from tests.imaging.test_photos import OWNER, TAKEN, XMP, camera_exif, saved
from tests.inference.test_inference import FakeModel, pipeline
from tests.profiles import DISPLAY_P3, LINEAR, in_display_p3, in_linear_light
from tests.release.test_release import skip_the_check
from tests.support import photo, tinted

pytestmark = pytest.mark.usefixtures("weights")

TINY = "--weights tiny.safetensors"
MODES = ("guided", "tiled", "tiled-plain", "whole")
LARGE = photo(size=(150, 100))


def grey_world(pixels):
    return pixels * 0.45 / pixels.mean((2, 3), keepdim=True)


def restored(function, given, **settings):
    return pipeline(FakeModel(function), **settings).run(given, given.pixels.dtype)[0]


@pytest.fixture
def whole():
    """`in/a.png` has 16 bits, alpha, a wide profile and tags."""
    tags = decode_photo(saved("JPEG", exif=camera_exif(1), xmp=XMP, dpi=(300, 300)), "a").tags
    pixels = in_display_p3(convert(tinted(photo()), np.uint16))
    alpha = np.tile(np.linspace(0, 65535, 48).astype(np.uint16), (32, 1))
    write_image(Path("in/a.png"), Photo(pixels, alpha, DISPLAY_P3, tags))
    return read_photo(Path("in/a.png"))


@pytest.mark.parametrize(
    "line",
    [
        f"infer in -o out {TINY}",
        "ensemble tiny.safetensors first --inputs in -o out",
        "ensemble bare first -o out",
    ],
)
def test_a_result_keeps_all_but_the_light(candle, whole, line):
    candle(f"infer in -o first {TINY}")
    first = read_photo(Path("first/a.png"))
    write_image(Path("bare/a.png"), convert(first.in_profile(None).pixels, np.uint8))
    candle(line)
    result = read_photo(Path("out/a.png"))
    assert (result.profile, result.tags) == (whole.profile, whole.tags)
    np.testing.assert_array_equal(result.alpha, whole.alpha)
    assert len(np.unique(result.pixels)) > 1000
    assert psnr(result.shown(), first.shown()) > 50 > psnr(result.shown(), whole.shown())


def test_a_blend_of_models_has_the_depth_of_its_input_also_in_a_release(candle, monkeypatch):
    skip_the_check(monkeypatch)
    write_image(Path("in/a.png"), photo())
    candle(
        "ensemble tiny.safetensors tiny.safetensors --inputs in -o out --format jpg --quality 70"
    )
    candle("release out -o release")
    assert "--format jpg --bit-depth 8 --quality 70" in Path("release/reproduce.sh").read_text()
    candle("ensemble tiny.safetensors tiny.safetensors --inputs in -o plain")
    assert not read_header(Path("plain/a.png")).is_deep


@pytest.mark.parametrize("mode", MODES)
def test_the_network_sees_srgb_whatever_the_profile(mode):
    def change(pixels):
        return pixels**0.7 * torch.tensor([0.8, 0.9, 1.0])[:, None, None]

    deep = convert(LARGE, np.uint16)
    expected = restored(change, Photo(deep), mode=mode).pixels
    for pixels, profile in ((in_display_p3(deep), DISPLAY_P3), (in_linear_light(deep), LINEAR)):
        assert (
            psnr(restored(change, Photo(pixels, profile=profile), mode=mode).shown(), expected) > 40
        )


@pytest.mark.parametrize("mode", MODES)
def test_colours_outside_srgb_stay_unless_their_tint_is_removed(mode):
    pixels = np.zeros((100, 150, 3), np.uint8)
    pixels[:, :75, 0], pixels[:, 75:, 1] = LARGE[:, :75, 0], LARGE[:, 75:, 1]
    wide = Photo(pixels, profile=DISPLAY_P3)
    assert psnr(wide.in_profile(None).in_profile(DISPLAY_P3).pixels, pixels) < 20
    assert psnr(restored(lambda same: same, wide, mode=mode).pixels, pixels) > 55
    darker = restored(lambda image: image * 0.7, wide, mode=mode).pixels
    assert np.median(np.sort(darker)[..., 1]) < 8
    grey = restored(lambda image: image.amax(1, keepdim=True).expand_as(image), wide, mode=mode)
    assert np.median(np.ptp(grey.pixels, axis=2)) < 4


@pytest.mark.parametrize("mode", [*MODES, "resize"])
def test_colours_under_transparent_pixels_have_no_effect(mode):
    rows, columns = np.ogrid[:100, :150]
    is_visible = np.hypot(rows - 50, columns - 75) < 45
    alpha, results = is_visible.astype(np.uint8) * 255, []
    for hidden in ((0, 0, 0), (0, 255, 0)):
        pixels = np.where(is_visible[..., None], LARGE, np.uint8(hidden))
        results.append(restored(grey_world, Photo(pixels, alpha), mode=mode).pixels)
    np.testing.assert_array_equal(*results)


def test_evaluate_scores_a_deep_photo_as_infer_and_score_do(candle):
    dark = convert(photo(), np.uint16) // 50
    write_image(Path("deep/input/a.png"), dark)
    write_image(Path("deep/gt/a.png"), dark + 40)
    candle(f"infer deep/input -o out {TINY} --strength 0.01")
    scored = candle("score out deep/gt --metrics psnr --json").json["mean"]["psnr"]
    line = "evaluate tiny.safetensors --data deep --split all --strength 0.01 --metrics psnr --json"
    assert candle(line).json["rows"][0]["mean"]["psnr"] == pytest.approx(scored, abs=1e-6)


def test_a_jpeg_shows_white_where_the_input_was_transparent(candle, whole):
    assert "transparent parts" in candle(f"infer in -o out {TINY} --format jpg").err
    assert np.array(PIL.Image.open("out/a.jpg"))[:, 0].min() > 245


def test_nothing_for_other_people_names_the_owner_or_the_place(candle, monkeypatch):
    skip_the_check(monkeypatch)
    Path("in").mkdir()
    Path("in/a.jpg").write_bytes(saved("JPEG", exif=camera_exif(1), xmp=XMP))
    candle(f"infer in -o out {TINY} --report page.html --bit-depth 16")
    candle(f"infer in -o shallow {TINY}")
    candle("release out -o release")
    candle("figure out --inputs in -o figure.png")
    embedded = re.findall(r"base64,([A-Za-z0-9+/=]+)", Path("page.html").read_text())
    shared = [Path("figure.png").read_bytes(), *map(base64.b64decode, embedded)]
    shared += (path.read_bytes() for path in Path("release").rglob("*") if path.is_file())
    for folder in ("out", "shallow"):
        candle(f"package-submission {folder} -o a.zip")
        shared.append(entry := zipfile.ZipFile("a.zip").read("a.png"))
        assert (read_header(entry, "a").mode, decode(entry, "a").dtype) == ("RGB", np.uint8)
    secrets = OWNER.encode(), TAKEN.encode(), b"dc:title"
    assert all(secret in Path("out/a.png").read_bytes() for secret in secrets)
    assert not any(secret in data for secret in secrets for data in shared)


def test_a_damaged_profile_or_exif_is_named_and_costs_no_photo(candle):
    Path("in").mkdir()
    Path("in/a.jpg").write_bytes(saved("JPEG", icc_profile=b"no profile"))
    Path("in/b.jpg").write_bytes(saved("JPEG", exif=camera_exif()[:40]))
    Path("in/c.heic").write_bytes(saved("HEIF"))
    first, second = sorted(candle(f"infer in -o out {TINY}").err.splitlines())
    assert re.search("a.jpg: its colour profile is damaged", first)
    assert re.search("b.jpg: its EXIF is damaged", second)
    assert len(list(Path("out").glob("*.png"))) == 3


def test_the_same_format_keeps_each_name_and_the_record_holds_the_choices(candle):
    kinds = {"a.JPG": "JPEG", "b.png": "PNG", "c.heic": "HEIF", "d.tif": "TIFF", "e.webp": "WEBP"}
    Path("in").mkdir()
    for name, kind in kinds.items():
        Path("in", name).write_bytes(saved(kind))
    flags = f"{TINY} --format same --strength 0.5 --keep shadows --keep exposure"
    candle(f"infer in -o out {flags} --quality 30")
    candle(f"infer in -o fine {flags}")
    assert {name: read_header(Path("out", name)).format for name in kinds} == kinds
    smaller = [n for n in kinds if Path("out", n).stat().st_size < Path("fine", n).stat().st_size]
    assert smaller == ["a.JPG", "c.heic", "e.webp"]
    settings = json.loads(Path("out/candle-run.json").read_text())["settings"]
    chosen = {"format": "same", "quality": 30, "strength": 0.5, "keep": ["exposure", "shadows"]}
    assert settings.items() >= chosen.items()
    assert "exactly" in candle("release out -o release").out


def test_one_input_is_written_to_the_named_file(candle, whole):
    candle(f"infer in/a.png -o fixed.tif {TINY} --report page.html")
    candle(f"infer in/a.png -o fixed.tif {TINY} --strength 0")  # It replaces its own file.
    result = read_photo(Path("fixed.tif"))
    np.testing.assert_array_equal(result.pixels, whole.pixels)
    assert TAKEN.encode() in result.tags.exif
    assert "Cannot read" not in Path("page.html").read_text()


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("in/a.png -o in/a.png --overwrite", "never replaced"),
        ("in/a.png -o link.png --overwrite", "never replaced"),
        ("in/a.png -o in --format same --overwrite", "never replaced"),
        ("in/a.png -o in/b.png", "add --overwrite"),
        ("in -o fixed.png", "there are 2 inputs"),
        ("in/a.png -o fixed.png --format jpg", "leave out --format jpg"),
        ("in/a.png -o fixed.png --quality 80", "PNG is lossless"),
        ("in/a.png -o fixed.jpg --bit-depth 16", "JPEG holds 8 bits"),
        ("in/a.png -o fixed.gif", "end its name in one of"),
    ],
)
def test_a_wrong_output_is_refused_and_changes_nothing(candle, rest, cause):
    for seed, name in enumerate(("in/a.png", "in/b.png")):
        write_image(Path(name), photo(seed))
    os.link("in/a.png", "link.png")
    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    assert cause in " ".join(candle(f"infer {rest} {TINY}", code=1).err.split())
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before


def test_python_saves_the_file_that_infer_writes(candle, whole):
    candle(f"infer in/a.png -o cli.webp {TINY} --strength 0.6 --keep exposure --quality 80")
    restore = candle_cli.load("tiny.safetensors", strength=0.6, keep="exposure")
    restore.save("in/a.png", "python.webp", quality=80)
    assert Path("python.webp").read_bytes() == Path("cli.webp").read_bytes()
    assert psnr(restore("in/a.png"), read_photo(Path("cli.webp")).shown()) > 30
    with pytest.raises(CandleError, match="never replaced"):
        restore.save("in/a.png", "in/a.png", overwrite=True)
