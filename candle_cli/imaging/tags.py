"""EXIF, XMP and the resolution: what a result keeps of its input's tags."""

import re
import struct
import threading
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from PIL.ExifTags import IFD, Base
from PIL.Image import Exif
from PIL.TiffImagePlugin import ImageFileDirectory_v2

from candle_cli.imaging.sizes import Size

EXIF_ERRORS = (SyntaxError, ValueError, TypeError, LookupError, ArithmeticError, struct.error)

_DESCRIPTIVE = {
    *(Base.DocumentName, Base.ImageDescription, Base.Make, Base.Model, Base.Software),
    *(Base.DateTime, Base.Artist, Base.HostComputer, Base.Rating, Base.RatingPercent),
    *(Base.Copyright, Base.XPTitle, Base.XPComment, Base.XPAuthor, Base.XPKeywords, Base.XPSubject),
}
"""The tags of EXIF's main directory that are kept. Its others say how the old file was stored."""
_GONE = (
    rb"tiff:Orientation|\w+:Thumbnails|hdrgm:\w+|G?Container:Directory|xmpNote:HasExtendedXMP"
    rb"|G?Camera:(?:MotionPhoto|MicroVideo)\w*"
)
"""The XMP properties that describe what a result does not have, such as a gain map or a video."""
_STALE_XMP = re.compile(rb"""\s(?:%s)=(["']).*?\1|<(%s)>.*?</\2>""" % (_GONE, _GONE), re.DOTALL)
_UNKNOWN_DPI = (72, 72)
_UNITS_PER_INCH = {2: 1, 3: 2.54}
_CATCHING = threading.Lock()


@dataclass(frozen=True)
class Tags:
    """A photo's tags, rewritten for its upright pixels, without an orientation or a thumbnail."""

    exif: bytes = b""
    xmp: bytes = b""
    dpi: tuple[float, float] | None = None

    def __bool__(self) -> bool:
        return bool(self.exif or self.xmp or self.dpi)

    @classmethod
    def upright(cls, exif: Exif, info: Mapping[str, Any], size: Size, is_turned: bool) -> "Tags":
        """`info` is Pillow's, and `size` is upright. Damaged EXIF raises one of `EXIF_ERRORS`."""
        stated = filter(None, (_dpi(info.get("dpi")), _dpi(_exif_resolution(exif))))
        dpi = min(stated, key=lambda each: each == _UNKNOWN_DPI, default=None)
        dpi = dpi[::-1] if dpi and is_turned else dpi
        xmp = _STALE_XMP.sub(b"", info.get("xmp") or b"")
        return cls(_upright_exif(exif, size, dpi), xmp, dpi)


def resolution_tags(dpi: tuple[float, float] | None) -> dict[int, float]:
    if not dpi:
        return {}
    return {Base.XResolution: dpi[0], Base.YResolution: dpi[1], Base.ResolutionUnit: 2}


def says_adobe_rgb(exif: Exif) -> bool:
    """Cameras mark Adobe RGB with these two tags, and embed no profile."""
    camera = exif.get_ifd(IFD.Exif)
    is_uncalibrated = camera.get(Base.ColorSpace) == 0xFFFF and IFD.Interop in camera
    return is_uncalibrated and exif.get_ifd(IFD.Interop).get(Base.InteropIndex) == "R03"


@contextmanager
def pillows_complaints() -> Iterator[list[warnings.WarningMessage]]:
    """Pillow only warns about most damage in EXIF. One thread at a time can collect warnings."""
    with _CATCHING, warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", module="PIL")
        yield caught


def _upright_exif(exif: Exif, size: Size, dpi: tuple[float, float] | None) -> bytes:
    kept = Exif()
    kept.endian = exif.endian  # A Unicode comment is stored in this byte order.
    kept.update(_writable({tag: exif[tag] for tag in exif if tag in _DESCRIPTIVE}))
    if camera := _writable(exif.get_ifd(IFD.Exif), IFD.Exif):
        # The maker's notes point to places in the old file, and may hold a preview of it.
        camera.pop(Base.MakerNote, None)
        sides = zip((Base.ExifImageWidth, Base.ExifImageHeight), size, strict=True)
        camera |= {tag: side for tag, side in sides if tag in camera}
        if camera.pop(IFD.Interop, None):
            camera[IFD.Interop] = _writable(exif.get_ifd(IFD.Interop), IFD.Interop)
        kept[IFD.Exif] = camera
    if position := _writable(exif.get_ifd(IFD.GPSInfo), IFD.GPSInfo):
        kept[IFD.GPSInfo] = position
    if not kept:
        return b""
    kept.update(resolution_tags(dpi))
    return kept.tobytes()


def _writable(tags: Mapping[int, Any], group: int | None = None) -> dict[int, Any]:
    """The tags that Pillow can write. Some cameras give a tag a type against the standard."""
    kept = {}
    for tag, value in tags.items():
        directory = ImageFileDirectory_v2(group=group)
        with suppress(AttributeError, *EXIF_ERRORS):
            directory[tag] = as_written(value)
            directory.tobytes()
            kept[tag] = as_written(value)
    return kept


def as_written(value: Any) -> Any:
    """Pillow reads text as Latin-1 but writes ASCII, and so would turn © into question marks."""
    return value.encode("latin-1") if isinstance(value, str) and not value.isascii() else value


def _exif_resolution(exif: Exif) -> Any:
    scale = _UNITS_PER_INCH.get(exif.get(Base.ResolutionUnit, 2), 0)
    return [exif.get(tag, 0) * scale for tag in (Base.XResolution, Base.YResolution)]


def _dpi(values: Any) -> tuple[float, float] | None:
    """None unless both values are plausible."""
    is_plausible = values and all(0 < float(value) < 65536 for value in values)
    return (float(values[0]), float(values[1])) if is_plausible else None
