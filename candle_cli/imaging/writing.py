"""Writing image files. A photo keeps its depth, alpha, profile and tags, as far as they fit."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import PIL.Image
import pillow_heif
from PIL.ExifTags import Base

from candle_cli.errors import CandleError
from candle_cli.imaging import png
from candle_cli.imaging.arrays import Image, size_of
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.profiles import same_colours
from candle_cli.imaging.tags import Tags, as_written, resolution_tags
from candle_cli.storage.files import write_bytes

DEFAULT_QUALITY = 95
_FULL_CHROMA_QUALITY = 90
"""From this quality on, a lossy format stores the colour of every pixel."""


def _samples(photo: Photo) -> Image:
    samples = photo.pixels if photo.alpha is None else np.dstack([photo.pixels, photo.alpha])
    return np.ascontiguousarray(samples)


def _png(photo: Photo, quality: int) -> bytes:
    fast = {"strategy": imagecodecs.PNG.STRATEGY.RLE, "filter": imagecodecs.PNG.FILTER.SUB}
    return png.with_tags(bytes(imagecodecs.png_encode(_samples(photo), 1, **fast)), photo)


def _tiff(photo: Photo, quality: int) -> bytes:
    """An EXIF block is a TIFF without pixels. tifffile writes no EXIF, and Pillow no 16-bit RGB."""
    samples, tags = _samples(photo), _exif(photo.tags)
    height, width, channels = samples.shape
    layout = {
        Base.ImageWidth: width,
        Base.ImageLength: height,
        Base.BitsPerSample: (8 * samples.itemsize,) * channels,
        Base.Compression: 1,
        Base.PhotometricInterpretation: 2,
        Base.SamplesPerPixel: channels,
        Base.RowsPerStrip: height,
        Base.StripOffsets: 0,  # Pillow adds the length of the tags.
        Base.StripByteCounts: samples.nbytes,
    }
    optional = {
        Base.ExtraSamples: None if photo.alpha is None else 2,
        Base.InterColorProfile: photo.profile,
        Base.XMLPacket: photo.tags.xmp,
    }
    tags.update(layout | {tag: value for tag, value in optional.items() if value})
    ordered = samples.astype(
        samples.dtype.newbyteorder("<" if tags.endian == "<" else ">"), copy=False
    )
    return b"".join([tags.tobytes().removeprefix(b"Exif\0\0"), ordered.data])


def _exif(tags: Tags) -> PIL.Image.Exif:
    """With the resolution, for the formats that have no other place for it."""
    exif = PIL.Image.Exif()
    exif.load(tags.exif)
    exif.update({tag: as_written(value) for tag, value in exif.items()} | resolution_tags(tags.dpi))
    return exif


def _lossy_options(photo: Photo, quality: int) -> dict[str, Any]:
    exif = photo.tags.exif or (photo.tags.dpi and _exif(photo.tags).tobytes())
    tags = {"icc_profile": photo.profile, "exif": exif, "xmp": photo.tags.xmp}
    chroma = "4:4:4" if quality >= _FULL_CHROMA_QUALITY else "4:2:0"
    return {key: tag for key, tag in tags.items() if tag} | {
        "quality": quality,
        "subsampling": chroma,
    }


def _by_pillow(kind: str, photo: Photo, quality: int) -> bytes:
    file, options = io.BytesIO(), _lossy_options(photo, quality)
    options |= {"dpi": photo.tags.dpi} if photo.tags.dpi else {}
    PIL.Image.fromarray(_samples(photo)).save(file, kind, lossless=quality == 100, **options)
    return file.getvalue()


def _heic(photo: Photo, quality: int) -> bytes:
    file, samples = io.BytesIO(), _samples(photo)
    mode = "RGBA"[: samples.shape[2]] + (";16" if samples.itemsize == 2 else "")
    options = _lossy_options(photo, quality)
    pillow_heif.encode(mode, size_of(samples), samples.tobytes(), file, **options)
    return file.getvalue()


def _jpeg_2000(photo: Photo, quality: int) -> bytes:
    return bytes(imagecodecs.jpeg2k_encode(_samples(photo), planar=False))


def _by_opencv(suffix: str, photo: Photo, quality: int) -> bytes:
    return cv2.imencode(suffix, cv2.cvtColor(photo.pixels, cv2.COLOR_RGB2BGR))[1].tobytes()


@dataclass(frozen=True)
class Format:
    name: str
    encode: Callable[[Photo, int], bytes]
    is_deep: bool = True
    has_alpha: bool = True
    is_lossy: bool = False
    has_profile: bool = True
    tag_bytes: float = np.inf
    """The most that it holds of EXIF, and of XMP."""
    max_side: float = np.inf


_JPEG = Format(
    "JPEG",
    partial(_by_pillow, "JPEG"),
    is_deep=False,
    has_alpha=False,
    is_lossy=True,
    tag_bytes=65_500,
    max_side=65_500,
)
_PPM = Format("PPM", partial(_by_opencv, ".ppm"), has_alpha=False, has_profile=False, tag_bytes=0)
FORMATS = {
    ".png": Format("PNG", _png),
    **dict.fromkeys((".jpg", ".jpeg", ".jpe", ".jfif"), _JPEG),
    **dict.fromkeys((".tif", ".tiff"), Format("TIFF", _tiff)),
    **dict.fromkeys((".heic", ".heif", ".hif"), Format("HEIC", _heic, is_lossy=True)),
    ".webp": Format(
        "WebP", partial(_by_pillow, "WEBP"), is_deep=False, is_lossy=True, max_side=16_383
    ),
    ".avif": Format("AVIF", partial(_by_pillow, "AVIF"), is_deep=False, is_lossy=True),
    ".jp2": Format("JPEG 2000", _jpeg_2000, has_profile=False, tag_bytes=0),
    ".bmp": Format(
        "BMP",
        partial(_by_opencv, ".bmp"),
        is_deep=False,
        has_alpha=False,
        has_profile=False,
        tag_bytes=0,
    ),
    **dict.fromkeys((".ppm", ".pnm"), _PPM),
}
"""The formats that candle writes, by their suffixes."""


def reduced_to_format(photo: Photo, suffix: str) -> Photo:
    """What a file of this suffix can hold of the photo. Its `notes` name what is lost."""
    kind, lost = FORMATS[suffix.lower()], []
    if photo.pixels.dtype.kind == "f" or not kind.is_deep:
        photo = photo.as_dtype(np.uint8)
    if not kind.has_alpha:
        lost += [] if photo.is_opaque else ["its transparent parts, which are now white"]
        photo = photo.on_white()
    if not kind.has_profile:
        lost += [] if same_colours(photo.profile) else ["its profile, so it is now in sRGB"]
        photo = photo.in_profile(None)
    for name in ("exif", "xmp"):
        if len(getattr(photo.tags, name)) > kind.tag_bytes:
            lost.append(f"its {name.upper()}")
            photo = replace(photo, tags=replace(photo.tags, **{name: b""}))  # type: ignore[arg-type]
    notes = (f"{kind.name} cannot hold {part}" for part in lost)
    return replace(photo, notes=(*photo.notes, *notes))


def encode(image: Image | Photo, suffix: str, quality: int | None = None) -> bytes:
    """Encode in the format of `suffix`. A bare image is sRGB, and a float one gets 8 bits."""
    kind = FORMATS[suffix.lower()]
    photo = reduced_to_format(image if isinstance(image, Photo) else Photo(image), suffix)
    width, height = size_of(photo.pixels)
    problem = f"cannot write a {width}×{height} image as {kind.name}"
    if max(width, height) > kind.max_side:
        raise CandleError(f"{problem}, which holds up to {kind.max_side:,} pixels a side")
    try:
        return kind.encode(photo, quality or DEFAULT_QUALITY)
    except (OSError, ValueError, RuntimeError, cv2.error) as error:
        raise CandleError(f"{problem}: {error}") from error


def write_image(path: Path, image: Image | Photo, quality: int | None = None) -> None:
    write_bytes(path, encode(image, path.suffix, quality))
