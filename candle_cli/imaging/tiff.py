"""TIFF files. tifffile reads their samples, which OpenCV and Pillow can garble or cut to 8 bits."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL.ExifTags import Base
from PIL.Image import Exif
from PIL.TiffImagePlugin import PREFIXES, TiffImageFile
from tifffile import EXTRASAMPLE, PHOTOMETRIC

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import convert
from candle_cli.imaging.headers import Header, damaged, unsupported

FLOAT_SLACK = 0.01
"""How far past 0 or 1 rounding and ringing may take a floating-point sample."""

_GRAY = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_MODES = {
    PHOTOMETRIC.RGB: "RGB",
    PHOTOMETRIC.PALETTE: "P",
    **dict.fromkeys(_GRAY, "L"),
    PHOTOMETRIC.SEPARATED: "CMYK",
    PHOTOMETRIC.YCBCR: "YCbCr",
}
_CHANNELS = {"RGB": 3, "CMYK": 4, "YCbCr": 3, "L": 1, "P": 1}
_DAMAGE = (ValueError, TypeError, LookupError, RuntimeError, ArithmeticError, struct.error)


def is_tiff(file: IO[bytes]) -> bool:
    start = file.read(8)
    file.seek(0)
    return start.startswith(tuple(PREFIXES))


@contextmanager
def _main_page(file: IO[bytes], name: object) -> Iterator[Any]:
    """Yield the first page that is not a thumbnail."""
    try:
        with tifffile.TiffFile(file, name="image.tif") as tiff:
            if Base.DNGVersion in tiff.pages.first.tags:
                raise unsupported(name, "it is a camera RAW file")
            pages: list[Any] = [page.aspage() for page in tiff.pages[:5]]
            pages = [page for page in pages if not page.is_reduced] or pages
            page = pages[0]
            if page.samplesperpixel == 1 and [p.shape for p in pages[1:2]] == [page.shape]:
                raise unsupported(name, "it is a stack of grey pages, which may be colour channels")
            yield page
    except _DAMAGE as error:
        raise damaged(name) from error


def _label(value: Any) -> str:
    return str(getattr(value, "name", value))


def _page_header(page: Any, name: object) -> Header:
    if page.photometric not in _MODES:
        raise unsupported(name, f"it is a TIFF in the colour space {_label(page.photometric)}")
    if page.compression not in tifffile.TIFF.DECOMPRESSORS and page.bitspersample != 1:
        raise unsupported(name, f"it is a TIFF with the compression {_label(page.compression)}")
    dtype = page.dtype
    if dtype is None or not (dtype.kind in "bf" or (dtype.kind == "u" and dtype.itemsize <= 2)):
        raise unsupported(name, f"it is a TIFF of {dtype or 'unusual'} samples, with no set range")
    has_alpha = bool({EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA} & set(page.extrasamples))
    if page.photometric == PHOTOMETRIC.RGB and Base.ExtraSamples not in page.tags:
        has_alpha = page.samplesperpixel == 4  # OpenCV does not declare it.
    mode, channels = _MODES[page.photometric], page.samplesperpixel - has_alpha
    if channels < _CHANNELS[mode]:
        raise damaged(name)
    if page.imagedepth > 1 or (mode == "L" and channels not in (1, 3)):
        raise unsupported(name, "it is a TIFF of several bands or slices that are not RGB")
    if mode == "YCbCr" and page.planarconfig != 1 and page.bitspersample != 8:
        raise unsupported(name, f"it is a deep {mode} TIFF, stored channel by channel")
    return Header.of_stored(
        name,
        (page.imagewidth, page.imagelength),
        "TIFF",
        "RGB" if mode == "L" and channels == 3 else mode,
        has_alpha=has_alpha,
        orientation=page.tags.valueof(Base.Orientation),
        is_deep=page.bitspersample > 8 and mode != "P",
    )


def read_tiff_header(file: IO[bytes], name: object) -> Header:
    with _main_page(file, name) as page:
        return _page_header(page, name)


def decode_tiff(file: IO[bytes], name: object) -> tuple[NDArray[Any], Header, dict[str, Any], bool]:
    """Return the colours and any alpha, the header, the info, and whether they are upright."""
    with _main_page(file, name) as page:
        header, info = _page_header(page, name), _info(page, file)
        ends = map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))
        if max(ends) > page.parent.filehandle.size:
            raise damaged(name)
        # tifffile converts no colours, and has no codec for fax compression.
        if header.mode == "YCbCr" or page.bitspersample == 1:
            return _through_pillow(file, page.index, header, name), header, info, True
        samples = _samples(page)
        colours = samples[..., : _CHANNELS[header.mode]]
        if header.mode == "P":
            colours = _from_palette(colours[..., 0], page.colormap)
        else:
            colours = _full_range(colours, page.bitspersample, name)
        colours = ~colours if page.photometric == PHOTOMETRIC.MINISWHITE else colours
        if header.has_alpha:
            alpha = _full_range(samples[..., _CHANNELS[header.mode]], page.bitspersample, name)
            colours = np.dstack([colours, convert(alpha, colours.dtype)])
        return colours, header, info, False


def _info(page: Any, file: IO[bytes]) -> dict[str, Any]:
    """A TIFF's own tags are its EXIF."""

    def load_exif() -> Exif:
        exif = Exif()
        exif.endian, exif.bigtiff = page.parent.byteorder, page.parent.is_bigtiff
        exif.load_from_fp(file, page.offset)
        if describes_layout:
            exif.pop(Base.ImageDescription, None)
        return exif

    describes_layout = page.is_shaped or page.is_imagej or page.is_ome
    xmp = page.tags.valueof(Base.XMLPacket)
    return {
        "load_exif": load_exif,
        "xmp": xmp.encode() if isinstance(xmp, str) else xmp if isinstance(xmp, bytes) else None,
        "is_premultiplied": EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
    } | ({"icc_profile": page.iccprofile} if page.iccprofile else {})


def _samples(page: Any) -> NDArray[Any]:
    """The page as an H×W×samples array, whether it is stored interleaved or in planes."""
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
    return planes[0] if len(planes) == 1 else np.moveaxis(planes[..., 0], 0, 2)


def _from_palette(indices: NDArray[Any], palette: NDArray[Any]) -> NDArray[Any]:
    # Writers store 8-bit colours in the high byte or, against the standard, in the low one.
    return (palette.T >> 8 if palette.max() > 255 else palette.T).astype(np.uint8)[indices]


def _full_range(pixels: NDArray[Any], bits: int, name: object) -> NDArray[Any]:
    """Scale samples of any bit depth to the full range of uint8 or uint16."""
    if pixels.dtype.kind == "u" and bits in (8, 16):
        return pixels
    if pixels.dtype.kind == "f":
        low, high = float(pixels.min()), float(pixels.max())
        if not -FLOAT_SLACK <= low <= high <= 1 + FLOAT_SLACK:
            raise unsupported(
                name, f"its floating-point samples span {low:g} to {high:g}, not 0 to 1"
            )
    white = 1 if pixels.dtype.kind == "f" else 2**bits - 1
    dtype = np.uint8 if bits < 8 else np.uint16
    scaled = np.multiply(pixels, np.iinfo(dtype).max / white, dtype=np.float32)
    return np.clip(np.rint(scaled, out=scaled), 0, np.iinfo(dtype).max, out=scaled).astype(dtype)


def _through_pillow(file: IO[bytes], index: int, header: Header, name: object) -> NDArray[Any]:
    file.seek(0)
    try:
        opened = TiffImageFile(file)
        opened.seek(index)
        return np.array(opened.convert("RGB"))
    except (CandleError, MemoryError):
        raise
    except Exception as error:  # Pillow's errors share no class.
        raise unsupported(
            name, f"this kind of {header.mode} TIFF has no decoder ({error})"
        ) from error
