"""Files as cameras and editors write them. Pillow is the oracle."""

import io
import struct
import subprocess
import sys
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import imagecodecs
import numpy as np
import PIL.Image
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageOps
from skimage.color import rgb2xyz

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import convert, size_of
from candle_cli.imaging.color import to_linear, to_srgb
from candle_cli.imaging.files import check_same_size, list_images
from candle_cli.imaging.reading import decode, find_images, read_header, read_image, read_photo
from candle_cli.imaging.sizes import parse_size
from candle_cli.imaging.tensors import to_image, to_tensor
from candle_cli.imaging.writing import write_image
from candle_cli.metrics.fidelity import psnr
from tests.support import photo, write_photos

INFER = "infer in -o out --weights tiny.safetensors"


def save(name, image=None, **options):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    (image or PIL.Image.fromarray(photo())).save(path, **options)
    return path


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tiff", "avif"])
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


def test_a_webp_with_jpegs_exif_prefix_is_turned_as_its_header_says():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    data, block = save("a.webp", exif=exif, lossless=True).read_bytes(), exif.tobytes()
    body = data[8 : data.rindex(b"EXIF")] + b"EXIF" + struct.pack("<I", len(block)) + block
    Path("a.webp").write_bytes(b"RIFF" + struct.pack("<I", len(body)) + body)
    assert read_header(Path("a.webp")).size == (32, 48)
    np.testing.assert_array_equal(read_image(Path("a.webp")), np.rot90(photo(), -1))


@settings(max_examples=50)
@given(
    st.sampled_from([np.uint8, np.uint16, np.float32]),
    st.sampled_from([None, "lzw", "zlib", "lzma", "zstd", "packbits"]),
    st.sampled_from([1, 2, 3, 4]),
    st.fixed_dictionaries(
        {
            "planarconfig": st.sampled_from(["contig", "separate"]),
            "byteorder": st.sampled_from("<>"),
            "bigtiff": st.booleans(),
            "tile": st.sampled_from([None, (16, 32)]),
        }
    ),
    st.booleans(),
)
def test_a_tiff_is_read_however_it_is_stored(dtype, compression, channels, options, is_turned):
    samples = np.dstack([photo(), photo(1)])[..., :channels]
    shown = samples[..., :3] if channels > 2 else samples[..., [0, 0, 0]]
    stored = convert(samples, dtype)
    tifffile.imwrite(
        "a.tif",
        np.squeeze(stored.transpose(2, 0, 1) if options["planarconfig"] == "separate" else stored),
        photometric="rgb" if channels > 2 else "minisblack",
        extrasamples=None if channels % 2 else ["unassalpha"],
        compression=compression,
        predictor=compression in ("lzw", "zlib"),
        extratags=[(0x0112, "H", 1, 8 if is_turned else 1)],
        **(options | ({"planarconfig": None} if channels == 1 else {})),
    )
    read, header = read_photo(Path("a.tif")), read_header(Path("a.tif"))
    image = read.pixels
    np.testing.assert_array_equal(convert(image, np.uint8), np.rot90(shown, is_turned))
    assert (header.size, header.has_alpha) == (size_of(image), channels % 2 == 0)
    assert (image.dtype == np.uint8) == (dtype == np.uint8)
    if header.has_alpha:
        alpha = convert(read.alpha, np.uint8)
        np.testing.assert_array_equal(alpha, np.rot90(samples[..., -1], is_turned))


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(
    ("mode", "compression"),
    [
        ("RGB", "jpeg"),
        ("YCbCr", "jpeg"),
        ("YCbCr", "tiff_lzw"),
        ("1", "group4"),
        ("CMYK", "tiff_lzw"),
        ("CMYK", "raw"),
    ],
)
def test_tiffs_that_need_libtiff_are_read_as_pillow_shows_them(mode, compression, orientation):
    image = PIL.Image.fromarray(photo()).convert(mode)
    path = save(
        "a.tif",
        image,
        compression=compression,
        **({"quality": 98} if compression == "jpeg" else {}),
        tiffinfo={0x0112: orientation},
    )
    assert psnr(read_image(path), np.rot90(image.convert("RGB"), -(orientation == 6))) > 35


def test_twelve_bits_inverted_grey_and_a_thumbnail_first_are_read_rightly():
    deep = np.rint(photo() / 255 * 4095).astype(np.uint16)
    tifffile.imwrite("deep.tif", deep, photometric="rgb", bitspersample=12)
    tifffile.imwrite("inverted.tif", 255 - photo()[..., 0], photometric="miniswhite")
    with tifffile.TiffWriter("thumbnail.tif") as writer:
        writer.write(photo(1, (12, 8)), subfiletype=1)
        writer.write(photo())
    for name, shown in (
        ("deep", photo()),
        ("inverted", photo()[..., [0, 0, 0]]),
        ("thumbnail", photo()),
    ):
        np.testing.assert_array_equal(convert(read_image(Path(f"{name}.tif")), np.uint8), shown)


@pytest.mark.parametrize(
    ("samples", "options", "cause"),
    [
        (photo().astype(np.float32), {"photometric": "rgb"}, "not 0 to 1"),
        (photo() * np.float32("nan"), {"photometric": "rgb"}, "span nan"),
        (photo().astype(np.int16), {"photometric": "rgb"}, "int16 samples"),
        (photo(), {"photometric": "cielab"}, "CIELAB"),
        (photo().transpose(2, 0, 1), {"photometric": "minisblack"}, "stack of grey pages"),
    ],
)
def test_a_sound_tiff_that_is_no_rgb_image_is_refused_with_its_cause(samples, options, cause):
    tifffile.imwrite("a.tif", samples, **options)
    with pytest.raises(CandleError, match=f"{cause}.*convert it"):
        read_image(Path("a.tif"))


def test_a_twelve_bit_jpeg_is_not_called_damaged():
    Path("a.jpg").write_bytes(imagecodecs.jpeg8_encode(photo() * np.uint16(16), bitspersample=12))
    with pytest.raises(CandleError, match="12-bit JPEG; convert"):
        read_image(Path("a.jpg"))


def test_a_stereo_photo_is_found_and_gives_its_first_view():
    save("in/a.mpo", save_all=True, append_images=[PIL.Image.fromarray(photo(1))], quality=98)
    assert psnr(read_image(find_images(Path("in"))[0]), photo()) > 35


@settings(max_examples=60)
@given(
    st.sampled_from(["tiff", "png", "jpg", "webp", "bmp"]), st.integers(0, 180), st.integers(0, 255)
)
def test_a_damaged_header_gives_an_image_of_its_size_or_a_message(suffix, place, value):
    data = bytearray(save(f"a.{suffix}").read_bytes())
    data[place] = value
    with suppress(CandleError):
        size = read_header(bytes(data), "a").size
        if size[0] * size[1] < 10**6:
            assert decode(bytes(data), "a").shape == (size[1], size[0], 3)


def test_reading_changes_nothing_global():
    script = f"""
import cv2, PIL.Image, pathlib, warnings
def state():
    filters = [entry for entry in warnings.filters if "PIL" in str(entry)]
    return PIL.Image.MAX_IMAGE_PIXELS, cv2.utils.logging.getLogLevel(), filters
before = state()
from candle_cli.imaging.reading import read_image
read_image(pathlib.Path({save("a.png").name!r}))
assert state() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_wrong_extension_does_not_matter():
    np.testing.assert_array_equal(read_image(save("a.jpg", format="PNG")), photo())


@pytest.mark.usefixtures("weights")
def test_raw_and_exr_files_are_named_with_a_remedy(candle):
    save("in/a.DNG", format="TIFF")
    Path("in/b.exr").write_bytes(b"v/1\x01" + bytes(40))
    first, second = candle(INFER, code=1).err.splitlines()
    assert "a.DNG" in first
    assert "b.exr" in second
    assert "TIFF" in first
    assert "TIFF" in second


def test_a_video_is_not_called_damaged():
    with pytest.raises(CandleError, match="is a video"):
        decode(b"\0\0\0\x18ftypmp42" + bytes(40), "clip.mp4")


def test_an_image_over_the_limit_is_refused_from_its_header():
    data = bytearray(save("a.png").read_bytes())
    for width in (16000, 16001):
        data[16:24] = struct.pack(">II", width, 16000)
        data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
        if width == 16000:  # Past Pillow's own limit.
            assert read_header(bytes(data), "a.png").size == (16000, 16000)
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


def test_arrays_and_tensors_round_trip():
    np.testing.assert_allclose(to_image(to_tensor(photo())), photo() / 255, atol=1e-6)


@pytest.mark.parametrize("text", ["1024x768", "1024X768", "1024×768", " 1024 x 768 "])
def test_a_size_is_read_as_people_type_it(text):
    assert parse_size(text) == (1024, 768)


@pytest.mark.parametrize("text", ["1024", "1024x", "8x768", "1024x99999", "1.5x2", "9" * 5000])
def test_a_bad_size_is_refused_with_the_limits(text):
    with pytest.raises(ValueError, match="from 16 to 16384"):
        parse_size(text)


def test_the_size_check_names_each_file_that_differs_or_is_unreadable():
    write_image(Path("set/a.png"), photo(0, (24, 16)))
    write_image(Path("set/b.png"), photo(0, (16, 24)))
    Path("set/c.png").write_text("no image")
    a, b, c = list_images(Path("set"))
    check_same_size([(a, a.path)])
    with pytest.raises(
        CandleError, match=r"2 problems.*a.png is 24×16 but .*b.png is 16×24.*c.png"
    ):
        check_same_size([(a, b), (a, c.path)])


def ramp(white, channels):
    return np.linspace(0, white, 32 * 32 * channels).round().reshape(32, 32, channels)


def assert_same_brightness(image, samples, white):
    top = np.iinfo(image.dtype).max
    expected = np.broadcast_to(samples / white * top, image.shape)
    np.testing.assert_allclose(image, expected, atol=1)
    assert top >= white


@pytest.mark.parametrize("white", [1, 15, 255, 256, 1023, 4095, 65535])
@pytest.mark.parametrize("kind", ["P2", "P3", "P5", "P6"])
def test_a_ppm_is_scaled_by_its_own_maximum(kind, white):
    samples = ramp(white, 3 if kind in ("P3", "P6") else 1).astype(">u2" if white > 255 else "u1")
    text = " ".join(map(str, samples.flat)).encode() + b"\n"
    header = f"{kind}\n# made by dcraw 9 28\n32 32\n{white}\n".encode()
    image = decode(header + (text if kind in ("P2", "P3") else samples.tobytes()), "a.ppm")
    assert_same_brightness(image, samples, white)


@pytest.mark.parametrize("bits", [4, 8, 10, 12, 16])
@pytest.mark.parametrize(("container", "channels"), [("jp2", 1), ("jp2", 3), ("j2k", 3)])
def test_jpeg_2000_is_scaled_by_its_own_bit_depth(bits, container, channels):
    samples = ramp(2**bits - 1, channels).astype(np.uint16 if bits > 8 else np.uint8)
    data = imagecodecs.jpeg2k_encode(samples.squeeze(), bitspersample=bits, codecformat=container)
    assert_same_brightness(decode(data, "a.jp2"), samples, 2**bits - 1)


def test_a_png_with_a_flawed_profile_is_read_without_a_warning(capfd):
    buffer = io.BytesIO()
    PIL.Image.fromarray(photo()).save(buffer, "png", icc_profile=b"too short")
    np.testing.assert_array_equal(decode(buffer.getvalue(), "a.png"), photo())
    assert capfd.readouterr().err == ""
