"""Reading and writing image files.

Pillow reads the headers, and OpenCV decodes the pixels because it keeps 16 bits. TIFF files go
through `tiff.py`. The EXIF orientation is applied, and alpha is dropped.
"""

import io
import mimetypes
import re
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
import PIL.Image

from candle_cli.errors import CandleError
from candle_cli.imaging import tiff
from candle_cli.imaging.arrays import Image, convert, full_scale, size_of
from candle_cli.imaging.headers import EXIF_ORIENTATION, Header, damaged, unsupported
from candle_cli.imaging.sizes import Size
from candle_cli.storage.files import find_files

READABLE = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".tif", ".tiff"),
    *(".webp", ".avif", ".bmp", ".ppm", ".pgm", ".pnm", ".jp2"),
}
RAW = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"}
# These are listed with the other images, so that the user gets an error and not a silent skip.
UNREADABLE = RAW | {".heic", ".heif", ".jxl", ".exr", ".hdr"}
IMAGE_SUFFIXES = READABLE | UNREADABLE

_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "AVIF", "PPM", "JPEG2000", "GIF")
_COLOUR_CHUNKS = (b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP")
_OTHER_FORMATS = {b"ftyphei": "HEIC", b"ftypmif1": "HEIF", b"JXL ": "JPEG XL", b"v/1\x01": "EXR"}


def find_images(folder: Path) -> list[Path]:
    """Every image below `folder`. Finding none is an error."""
    found = find_files(folder, IMAGE_SUFFIXES)
    if not found:
        raise CandleError(f"no images in {folder}; looked for PNG, JPEG, TIFF, WebP and BMP files")
    return found


@contextmanager
def _open_file(data: bytes | Path, name: object) -> Iterator[tuple[IO[bytes], bool]]:
    """Yield the open file and whether it is a TIFF. Decoders' errors become `CandleError`s."""
    # Most RAW files are valid TIFFs, and would be read as their small preview image.
    if Path(str(name)).suffix.lower() in RAW:
        raise CandleError(f"{name} is a camera RAW file; develop it to a 16-bit TIFF or PNG first")
    try:
        with io.BytesIO(data) if isinstance(data, bytes) else data.open("rb") as file:
            is_tiff = file.read(4) in tiff.SIGNATURES
            file.seek(0)
            yield file, is_tiff
    except (MemoryError, cv2.error) as error:
        if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
            raise unsupported(name, f"OpenCV refuses it ({error.err})") from error
        raise CandleError(f"cannot read {name}: not enough memory for its pixels") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError, struct.error) as error:
        if cause := getattr(error, "strerror", None):
            raise CandleError(f"cannot read {name}: {cause}") from error
        if bits := re.search(r"cannot handle (\d+)-bit", str(error)):
            raise unsupported(name, f"it is a {bits[1]}-bit JPEG") from error
        raise damaged(name) from error


def _open_with_pillow(file: IO[bytes], name: object) -> PIL.Image.Image:
    """Like `PIL.Image.open`, but without its pixel limit, which can only be changed globally."""
    start = file.read(32)
    file.seek(0)
    PIL.Image.init()
    for factory, accepts in filter(None, map(PIL.Image.OPEN.get, _FORMATS)):
        if accepts and accepts(start) is True:
            return factory(file, "")
    if (mimetypes.guess_type(str(name))[0] or "").startswith("video/"):
        raise CandleError(f"{name} is a video; save its frames as images first")
    found = [kind for signature, kind in _OTHER_FORMATS.items() if signature in start]
    if found or Path(str(name)).suffix.lower() in UNREADABLE:
        raise unsupported(name, f"there is no decoder for {found[0] if found else 'its format'}")
    raise CandleError(f"cannot read {name}: it is damaged, or not an image")


def _pillow_header(opened: PIL.Image.Image, name: object) -> Header:
    for key in ("xmp", "XML:com.adobe.xmp"):  # Viewers rotate by EXIF only, not by XMP.
        opened.info.pop(key, None)
    try:
        # The base class reads the header alone; PNG's own method decodes the whole image.
        orientation = PIL.Image.Image.getexif(opened).get(EXIF_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):
        orientation = None  # Damaged EXIF data does not affect the pixels.
    return Header.of_stored(
        name,
        opened.size,
        opened.format or "",
        opened.mode,
        has_alpha=opened.has_transparency_data,
        orientation=orientation,
        profile=opened.info.get("icc_profile"),
    )


def read_header(data: bytes | Path, name: object = None) -> Header:
    """Read the header of a file, or of a file's bytes. Error messages call the file `name`."""
    name = data if name is None else name
    with _open_file(data, name) as (file, is_tiff):
        if is_tiff:
            return tiff.read_tiff_header(file, name)
        return _pillow_header(_open_with_pillow(file, name), name)


def read_size(path: Path) -> Size:
    return read_header(path).size


def decode(data: bytes, name: object) -> Image:
    """Decode a file's bytes to a uint8 or uint16 image. Error messages call the file `name`."""
    with _open_file(data, name) as (file, is_tiff):
        if is_tiff:
            pixels, header, is_upright = tiff.decode_tiff(file, name)
        else:
            opened, is_upright = _open_with_pillow(file, name), False
            header = _pillow_header(opened, name)
            pixels = _decode_pixels(opened, data, name)
        image = _apply_orientation(pixels, 1 if is_upright else header.orientation)
    if size_of(image) != header.size:
        raise damaged(name)
    return image


def _decode_pixels(opened: PIL.Image.Image, data: bytes, name: object) -> Image:
    """RGB pixels in their stored orientation. Pillow decodes AVIF, which some OpenCVs lack."""
    if opened.format == "AVIF":
        return np.array(opened.convert("RGB"))
    if opened.format == "PNG":  # libpng prints a warning about many a harmless colour profile.
        data = without_metadata(data, keep=())
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if image is None:
        raise damaged(name)
    if image.dtype not in (np.uint8, np.uint16):
        raise unsupported(name, f"it holds {image.dtype} samples")
    white = _white_level(opened, data)
    if white and white != full_scale(image.dtype):
        image = convert(image / np.float32(white), image.dtype)
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def _white_level(opened: Any, data: bytes) -> int | None:
    """The value of white, for the formats that declare one. OpenCV does not scale their samples."""
    if opened.format == "JPEG2000":
        # Byte 42 of the codestream holds the bit depth minus one.
        return 2 ** (data[data.index(b"\xff\x4f\xff\x51") + 42] + 1) - 1
    if opened.format == "PPM" and opened.mode != "1":
        header = re.sub(rb"#[^\r\n]*", b"", data[: opened.tile[0].offset])
        white = int(header.split()[3])
        # The exception: OpenCV does scale 8-bit samples that are written as text.
        return None if data.startswith((b"P2", b"P3")) and white < 256 else white
    return None


def _apply_orientation(pixels: Image, orientation: int) -> Image:
    pixels = np.ascontiguousarray(pixels)
    if orientation > 4:
        pixels = cv2.transpose(pixels)
    axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if axis is None else cv2.flip(pixels, axis)


def read_image(path: Path) -> Image:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise CandleError(f"cannot read {path}: {error.strerror}") from error


def is_opaque(data: bytes, name: object) -> bool:
    """Whether the alpha channel of a file that has one is fully opaque."""
    with _open_file(data, name) as (file, is_tiff):
        if is_tiff:
            return tiff.is_tiff_opaque(file, name)
        return _open_with_pillow(file, name).convert("RGBA").getchannel("A").getextrema()[0] == 255


def without_metadata(png: bytes, keep: Collection[bytes] = _COLOUR_CHUNKS) -> bytes:
    """A PNG with only its pixels and the chunks in `keep`: no EXIF, text or appended data."""
    kept, start, kind = [png[:8]], 8, b""
    while kind != b"IEND" and start < len(png):
        end, kind = start + 12 + int.from_bytes(png[start : start + 4]), png[start + 4 : start + 8]
        if kind[:1].isupper() or kind in keep:  # A capital marks a chunk that is required.
            kept.append(png[start:end])
        start = end
    return b"".join(kept)
