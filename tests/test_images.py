"""Files as cameras and editors write them. Pillow is the oracle."""

import io
import struct
import zipfile
import zlib
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageCms, ImageOps
from skimage.color import rgb2xyz

from candle_cli.errors import CandleError
from candle_cli.imaging.colour import to_linear, to_srgb
from candle_cli.imaging.images import (
    convert,
    find_images,
    read_header,
    read_image,
    size_of,
    write_image,
)
from candle_cli.metrics.fidelity import psnr
from tests.support import photo, write_photos

INFER = "infer in -o out --weights tiny.safetensors"
PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def save(name, picture=None, **options):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    (picture or PIL.Image.fromarray(photo())).save(path, **options)
    return path


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff"])
def test_every_exif_orientation_is_read_as_displayed(suffix, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    path = save(f"a.{suffix}", exif=exif)
    shown = np.array(ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(path.read_bytes()))))
    assert size_of(shown) == ((32, 48) if orientation > 4 else (48, 32))
    assert read_header(path).size == size_of(shown)
    assert psnr(read_image(path), shown) > 40


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        *((mode, "png") for mode in ("L", "1", "P", "LA", "RGBA")),
        *((mode, "tiff") for mode in ("L", "P", "CMYK", "RGBA")),
        ("CMYK", "jpg"),
        ("L", "jpg"),
        ("RGB", "bmp"),
    ],
)
def test_every_colour_mode_becomes_rgb(mode, suffix):
    path = save(f"a.{suffix}", PIL.Image.fromarray(photo()).convert(mode))
    assert psnr(read_image(path), np.array(PIL.Image.open(path).convert("RGB"))) > 40


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_sixteen_bits_are_kept(suffix):
    image = np.random.default_rng(0).integers(0, 65536, (5, 7, 3), np.uint16)
    write_image(Path(f"a.{suffix}"), image)
    np.testing.assert_array_equal(read_image(Path(f"a.{suffix}")), image)
    grey = save(f"grey.{suffix}", PIL.Image.fromarray(image[..., 0]))
    np.testing.assert_array_equal(read_image(grey), image[..., [0, 0, 0]])


def test_a_wrong_extension_does_not_matter():
    np.testing.assert_array_equal(read_image(save("a.jpg", format="PNG")), photo())


@pytest.mark.usefixtures("weights")
@pytest.mark.parametrize("file_format", ["png", "jpg", "tiff"])
def test_a_profile_is_carried_while_it_applies(candle, file_format):
    save("in/rgb.jpg", icc_profile=PROFILE)
    cmyk = PIL.Image.fromarray(photo()).convert("CMYK")
    save("in/cmyk.jpg", cmyk, icc_profile=PROFILE[:16] + b"CMYK" + PROFILE[20:])
    candle(f"{INFER} --format {file_format}")
    assert PIL.Image.open(f"out/rgb.{file_format}").info["icc_profile"] == PROFILE
    assert not PIL.Image.open(f"out/cmyk.{file_format}").info.get("icc_profile")


@pytest.mark.usefixtures("weights")
def test_the_loss_of_alpha_is_said(candle):
    save("in/a.png", PIL.Image.fromarray(np.dstack([photo(), photo(1)[..., 0]])))
    assert "alpha" in candle(INFER).err


@pytest.mark.usefixtures("weights")
def test_raw_and_heic_files_are_named_with_a_remedy(candle):
    save("in/a.DNG", format="TIFF")
    Path("in/b.heic").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    first, second = candle(INFER, code=1).err.splitlines()
    assert "a.DNG" in first
    assert "b.heic" in second
    assert "TIFF" in first
    assert "TIFF" in second


def test_an_image_over_the_limit_is_refused_from_its_header():
    data = bytearray(save("a.png").read_bytes())
    data[16:24] = struct.pack(">II", 16001, 16000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    Path("a.png").write_bytes(data)
    with pytest.raises(CandleError, match="256 megapixels"):
        read_image(Path("a.png"))


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "bmp"])
@pytest.mark.parametrize("share", [0, 0.02, 0.7])
def test_a_cut_off_file_is_an_error(suffix, share):
    path = save(f"a.{suffix}", PIL.Image.fromarray(photo(size=(200, 150))))
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])
    with pytest.raises(CandleError, match=f"a.{suffix}"):
        read_image(path)


def test_folders_are_searched_in_any_case_and_without_litter():
    write_photos("in", ["b.jpg", "deep/c.tif", "._b.jpg"])
    save("in/a.PNG")
    for name in ("notes.txt", ".DS_Store", "Thumbs.db"):
        Path("in", name).touch()
    assert [path.name for path in find_images(Path("in"))] == ["a.PNG", "b.jpg", "c.tif"]
    Path("empty").mkdir()
    with pytest.raises(CandleError, match="no images in empty"):
        find_images(Path("empty"))


@given(st.integers(0, 255), st.sampled_from([np.uint16, np.float32]))
def test_a_level_survives_every_conversion(level, dtype):
    pixel = np.full((1, 1, 3), level, np.uint8)
    assert (convert(convert(pixel, dtype), np.uint8) == level).all()
    assert (convert(to_srgb(to_linear(convert(pixel, dtype))), np.uint8) == level).all()
    assert to_linear(pixel)[0, 0, 0] == pytest.approx(rgb2xyz(pixel)[0, 0, 1], abs=1e-5)


@pytest.mark.usefixtures("weights")
def test_real_files_go_through_infer_score_and_package(candle, reference):
    formats = reference / "data/formats"
    count = len(list(formats.iterdir()))
    candle("infer -o out --weights tiny.safetensors", formats)
    upright, *turned = (read_image(Path(f"out/Landscape_{n}.png")) for n in (1, 3, 6))
    assert all(psnr(image, upright) > 25 for image in turned)
    assert candle("score --metrics psnr --json out", formats).json["count"] == count
    candle("package-submission out -o a.zip --inputs", formats)
    assert len(zipfile.ZipFile("a.zip").namelist()) == count + 1
