"""A file's colour space, alpha and tags: how they are read, and what each format keeps of them."""

import io
from pathlib import Path

import cv2
import imagecodecs
import numpy as np
import PIL.Image
import pillow_heif
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import ImageCms
from PIL.ExifTags import GPS, IFD, Base
from PIL.PngImagePlugin import PngInfo, putchunk

from candle_cli.data.maps import read_depth
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import convert
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.reading import decode, decode_photo, read_header, read_image, read_photo
from candle_cli.imaging.tags import Tags
from candle_cli.imaging.writing import FORMATS, encode, reduced_to_format
from candle_cli.metrics.fidelity import psnr
from tests.profiles import DISPLAY_P3, LINEAR, SRGB, dull_inks, in_display_p3, in_linear_light
from tests.support import photo

TAKEN, OWNER = "2011:03:14 09:26:53", "© Zoë Example"
XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:Description tiff:Orientation="6" dc:title="Lamp">'
    b"<xmp:Thumbnails><xmpGImg:image>old</xmpGImg:image></xmp:Thumbnails>"
    b"</rdf:Description></x:xmpmeta>"
)
TAGGED = (".png", ".jpg", ".tif", ".webp", ".avif", ".heic")


def camera_exif(orientation=6):
    exif = PIL.Image.Exif()
    exif.update({Base.Model: "Model 7", Base.Copyright: OWNER.encode()})
    exif[Base.Orientation] = orientation
    exif[IFD.Exif] = {Base.DateTimeOriginal: TAKEN, Base.ExifImageWidth: 48}
    exif[IFD.GPSInfo] = {GPS.GPSLatitudeRef: "N", GPS.GPSLatitude: (48.0, 8.0, 30.0)}
    return exif.tobytes()


def saved(kind, pixels=None, mode=None, **options):
    file, image = io.BytesIO(), PIL.Image.fromarray(photo() if pixels is None else pixels)
    if kind == "HEIF":
        pillow_heif.from_pillow(image).save(file, **{"quality": -1, "chroma": 444} | options)
    else:
        image.convert(mode).save(file, kind, **options)
    return file.getvalue()


def opened(data):
    file = io.BytesIO(data)
    is_heic = pillow_heif.get_file_mimetype(data).startswith("image/hei")
    return pillow_heif.HeifImageFile(file) if is_heic else PIL.Image.open(file)


def with_chunks(pixels, *chunks):
    """A PNG with these chunks after its pixels, where ImageMagick puts some of them."""
    data, file = imagecodecs.png_encode(pixels), io.BytesIO()
    for chunk in chunks:
        putchunk(file, *chunk)
    return data[:-12] + file.getvalue() + data[-12:]


@pytest.mark.parametrize("suffix", TAGGED)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "HEIF"])
def test_tags_are_kept_without_the_orientation_or_a_thumbnail(kind, suffix):
    text = PngInfo()
    text.add_itxt("XML:com.adobe.xmp", XMP.decode())
    exif = PIL.Image.Exif()
    exif.load(camera_exif())
    exif[Base.Copyright] = OWNER.encode()
    exif.update({Base.XResolution: 300, Base.YResolution: 240, Base.ResolutionUnit: 2})
    exif.update({Base.XMLPacket: XMP} if kind == "TIFF" else {})
    block = exif if kind == "TIFF" else exif.tobytes()
    source = saved(kind, exif=block, xmp=XMP, pnginfo=text, dpi=(300, 240))
    result = opened(encode(decode_photo(source, "a"), suffix))
    tags = result.getexif()
    assert psnr(np.array(result.convert("RGB")), np.rot90(photo(), -1)) > 28
    assert tags.get(Base.Orientation, 1) == 1
    assert (tags[Base.Model], tags[Base.Copyright].encode("latin-1").decode()) == ("Model 7", OWNER)
    assert tags.get_ifd(IFD.Exif) == {Base.DateTimeOriginal: TAKEN, Base.ExifImageWidth: 32}
    assert tags.get_ifd(IFD.GPSInfo)[GPS.GPSLatitude] == (48, 8, 30)
    assert b'dc:title="Lamp"' in result.info["xmp"]
    assert b"Thumbnails" not in result.info["xmp"]
    assert b'Orientation="6"' not in result.info["xmp"]
    dpi = result.info.get("dpi", (tags[Base.XResolution], tags[Base.YResolution]))
    assert sorted(map(float, dpi)) == pytest.approx([240, 300], abs=0.1)
    assert dpi[0] < dpi[1] or kind == "HEIF"  # libheif turns a photo before candle sees it.


def test_an_exif_thumbnail_is_dropped():
    thumbnail = saved("JPEG", photo(1, (8, 8)))
    first = b"II*\0\x08\0\0\0\x01\0\x10\x01\x02\0\x02\0\0\0M\0\0\0\x1a\0\0\0"
    second = b"\x01\0\x01\x02\x04\0\x01\0\0\0\x2c\0\0\0\0\0\0\0"
    source = saved("JPEG", exif=b"Exif\0\0" + first + second + thumbnail)
    assert opened(source).getexif().get_ifd(IFD.IFD1)
    tags = opened(result := encode(decode_photo(source, "a"), ".jpg")).getexif()
    assert (tags[Base.Model], tags.get_ifd(IFD.IFD1), thumbnail in result) == ("M", {}, False)


def test_what_describes_the_old_file_is_dropped():
    exif = PIL.Image.Exif()
    exif[IFD.Exif] = {Base.MakerNote: b"a preview", Base.LensModel: "50 mm"}
    xmp = b'<a hdrgm:Version="1.0" GCamera:MotionPhoto="1">'
    xmp += b"<Container:Directory>x</Container:Directory></a>"
    tags = decode_photo(saved("JPEG", exif=exif, xmp=xmp), "a").tags
    assert (b"a preview" in tags.exif, b"50 mm" in tags.exif) == (False, True)
    assert (tags.xmp, tags.dpi) == (b"<a></a>", None)


@pytest.mark.parametrize("keyword", [b"gamma", b"xmp", b"dpi", b"exif", b"transparency"])
def test_a_pngs_text_is_not_taken_for_its_tags(keyword):
    read = decode_photo(with_chunks(photo(), (b"tEXt", keyword + b"\x0072")), "a")
    assert (read.tags, read.profile, read.notes) == (Tags(), None, ())


def test_a_damaged_chunk_is_named_and_a_large_profile_is_kept():
    data = with_chunks(photo(), (b"eXIf", camera_exif()[6:]))
    read = decode_photo(data.replace(b"Model 7", b"Model 8"), "a")
    assert read.notes == ("its eXIf chunk is damaged, and is left out",)
    large = DISPLAY_P3 + bytes(1_200_000)
    assert decode_photo(encode(Photo(photo(), profile=large), ".png"), "a").profile == large


def test_linear_light_keeps_its_dark_levels_in_8_bits():
    ramp = np.arange(50, dtype=np.uint8)[None, :, None].repeat(3, 2)
    shallow = Photo(in_linear_light(ramp), profile=LINEAR).as_dtype(np.uint8)
    np.testing.assert_allclose(shallow.shown(), ramp, atol=1)


def test_opencvs_tiff_keeps_its_alpha():
    data = cv2.imencode(".tif", np.dstack([photo(), photo(1)[..., 0]]))[1].tobytes()
    np.testing.assert_array_equal(decode_photo(data, "a").alpha, photo(1)[..., 0])


def test_tags_after_a_pngs_pixels_count():
    data = with_chunks(photo(), (b"eXIf", camera_exif()[6:]))
    assert read_header(data, "a").size == (32, 48)
    assert TAKEN.encode() in decode_photo(data, "a").tags.exif


@pytest.mark.parametrize("suffix", sorted(FORMATS))
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_each_format_gives_back_what_it_is_said_to_hold(suffix, dtype):
    alpha = np.where(photo(1)[..., 0] > 128, 255, 90).astype(np.uint8)
    whole = Photo(in_display_p3(photo()), alpha, DISPLAY_P3).as_dtype(dtype)
    kind, held = FORMATS[suffix], reduced_to_format(whole, suffix)
    read = decode_photo(encode(whole, suffix), "a")
    assert read.pixels.dtype == (dtype if kind.is_deep else np.uint8)
    assert (read.alpha is not None, read.profile) == (kind.has_alpha, held.profile)
    assert psnr(read.shown(), whole.shown()) > (28 if kind.is_lossy else 44)
    assert len(held.notes) == (not kind.has_alpha) + (not kind.has_profile)


def test_a_deep_tiff_with_alpha_and_tags_opens_in_tifffile():
    samples = np.random.default_rng(0).integers(0, 65536, (5, 7, 4), np.uint16)
    tags = decode_photo(saved("JPEG", exif=camera_exif(), dpi=(300, 300)), "a").tags
    Path("a.tif").write_bytes(encode(Photo(samples[..., :3], samples[..., 3], SRGB, tags), ".tif"))
    with tifffile.TiffFile("a.tif") as file:
        page = file.pages.first
        np.testing.assert_array_equal(page.asarray(), samples)
        assert page.tags["ExifTag"].value["DateTimeOriginal"] == TAKEN
        assert (page.iccprofile, page.resolution, page.extrasamples) == (SRGB, (300, 300), (2,))


def test_tags_that_are_too_long_for_a_jpeg_are_named():
    long = Photo(photo(), tags=Tags(xmp=b"<a>" + b" " * 70_000 + b"</a>"))
    assert reduced_to_format(long, ".jpg").notes == ("JPEG cannot hold its XMP",)
    assert decode_photo(encode(long, ".png"), "a").tags == long.tags
    assert not decode_photo(encode(long, ".jpg"), "a").tags.xmp


def nclx(primaries, transfer):
    numbers = {"color_primaries": primaries, "transfer_characteristics": transfer}
    return numbers | {"matrix_coefficients": 6, "full_range_flag": 1}


def adobe_jpeg():
    exif = PIL.Image.Exif()
    exif[IFD.Exif] = {Base.ColorSpace: 0xFFFF, IFD.Interop: {Base.InteropIndex: "R03"}}
    adobe = io.BytesIO(imagecodecs.cms_profile("adobergb"))
    pixels = ImageCms.profileToProfile(PIL.Image.fromarray(photo()), io.BytesIO(SRGB), adobe)
    return saved("JPEG", np.array(pixels), exif=exif, quality=100, subsampling=0)


WIDE = in_display_p3(photo())


@pytest.mark.parametrize(
    "make",
    [
        lambda: saved("PNG", WIDE, icc_profile=DISPLAY_P3),
        lambda: saved("TIFF", WIDE, icc_profile=DISPLAY_P3),
        lambda: saved("HEIF", WIDE, icc_profile=DISPLAY_P3),
        lambda: saved("HEIF", WIDE, save_nclx_profile=True, **nclx(12, 13)),
        lambda: imagecodecs.avif_encode(WIDE, 98, primaries=12, transfer=13, pixelformat="444"),
        lambda: with_chunks(WIDE, (b"cICP", bytes([12, 13, 0, 1]))),
        lambda: with_chunks(in_linear_light(photo()), (b"cICP", bytes([1, 8, 0, 1]))),
        lambda: with_chunks(in_linear_light(photo()), (b"gAMA", (100_000).to_bytes(4))),
        lambda: with_chunks(photo(), (b"gAMA", (45_455).to_bytes(4))),
        adobe_jpeg,
    ],
)
def test_each_way_to_name_a_colour_space_gives_the_same_srgb(make):
    assert psnr(WIDE, photo()) < 35
    assert psnr(decode(make(), "a"), photo()) > 44


def test_hdr_without_a_profile_is_refused_by_name():
    for data in (
        with_chunks(photo(), (b"cICP", bytes([9, 16, 0, 1]))),
        saved("HEIF", save_nclx_profile=True, **nclx(9, 18)),
    ):
        with pytest.raises(CandleError, match=r"a.png: it is in HDR \((PQ|HLG)\).*export it"):
            decode(data, "a.png")


def test_grey_is_converted_through_its_profile():
    profile = imagecodecs.cms_profile("gray", gamma=1.0)
    grey = photo()[..., [0, 0, 0]]
    tifffile.imwrite("a.tif", in_linear_light(grey)[..., 0], iccprofile=profile)
    assert psnr(read_image(Path("a.tif")), grey) > 45
    np.testing.assert_allclose(
        read_depth(Path("a.tif")) * 65535, in_linear_light(grey)[..., 0], atol=0.1
    )


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_is_converted_through_its_profile(kind):
    source, profile = PIL.Image.fromarray(photo()).convert("CMYK"), dull_inks()
    shown = np.array(
        ImageCms.profileToProfile(source, io.BytesIO(profile), io.BytesIO(SRGB), outputMode="RGB")
    )
    source.save("a", kind, icc_profile=profile, **({"quality": 100} if kind == "JPEG" else {}))
    assert psnr(np.array(source.convert("RGB")), shown) < 30
    assert psnr(read_image(Path("a")), shown) > 40


@pytest.mark.parametrize("bits", [10, 12])
def test_a_deep_avif_keeps_its_levels(bits):
    samples = np.rint(photo() / 255 * (2**bits - 1)).astype(np.uint16)
    read = decode(imagecodecs.avif_encode(samples, 100, bitspersample=bits), "a")
    assert read.dtype == np.uint16
    np.testing.assert_allclose(read / 65535, samples / (2**bits - 1), atol=2e-5)


def test_premultiplied_and_keyed_alpha_are_read():
    half = np.dstack([convert(photo(), np.uint16) // 2, np.full((32, 48), 32768, np.uint16)])
    tifffile.imwrite("a.tif", half, photometric="rgb", extrasamples=["assocalpha"])
    np.testing.assert_array_equal(read_photo(Path("a.tif")).as_dtype(np.uint8).pixels, photo())
    for mode in ("P", "L", "RGB"):
        key = PIL.Image.fromarray(photo()).convert(mode).getpixel((0, 0))
        data = saved("PNG", mode=mode, transparency=key)
        read = decode_photo(data, "a")
        np.testing.assert_array_equal(read.alpha, np.array(opened(data).convert("RGBA"))[..., 3])
        assert read.shown()[0, 0].tolist() == [255] * 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    "profile", [b"no profile", DISPLAY_P3[:200], SRGB.replace(b"rXYZ", b"none")]
)
def test_a_damaged_profile_is_named_and_ignored(kind, profile, capfd):
    read = decode_photo(saved(kind, icc_profile=profile), "a")
    assert read.profile is None
    assert "profile is damaged" in read.notes[0]
    assert capfd.readouterr().err == ""


@pytest.mark.filterwarnings("error")
@given(st.integers(6, len(camera_exif()) - 1), st.integers(0, 255), st.booleans())
def test_no_damage_to_exif_costs_the_pixels(place, value, is_cut):
    exif = bytearray(camera_exif(orientation=1))
    exif[place:] = b"" if is_cut else bytes([value]) + exif[place + 1 :]
    read = decode_photo(saved("JPEG", exif=bytes(exif)), "a")
    for suffix in (".png", ".jpg", ".tif"):
        assert decode(encode(read, suffix), "a").shape == read.pixels.shape
    if is_cut and 6 < place < 100:
        assert "EXIF is damaged" in read.notes[0]
