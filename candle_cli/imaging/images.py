"""Reading and writing pictures.

Above this module an image is an H×W×3 RGB array, upright as a viewer shows it. Its type gives its
range: uint8 and uint16 span the whole type, as stored, and float32 spans 0 to 1.
"""

import importlib
import io
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TypeAlias

import cv2
import numpy as np
import PIL.Image
import tifffile
from numpy.typing import DTypeLike, NDArray

from candle_cli.errors import CandleError
from candle_cli.imaging import tiff
from candle_cli.imaging.headers import EXIF_ORIENTATION, damaged, unsupported
from candle_cli.imaging.headers import MAX_PIXELS as MAX_PIXELS
from candle_cli.imaging.headers import Header as Header
from candle_cli.imaging.headers import Size as Size
from candle_cli.storage.files import find_files, write_bytes

Image: TypeAlias = NDArray[Any]

READABLE = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".tif", ".tiff"),
    *(".webp", ".avif", ".bmp", ".ppm", ".pgm", ".pnm", ".jp2"),
}
RAW = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"}
# Found like any photo, so that they are refused by name instead of being passed over.
UNREADABLE = RAW | {".heic", ".heif", ".jxl", ".exr", ".hdr"}
IMAGE_SUFFIXES = READABLE | UNREADABLE

_FORMATS = {
    "PNG": (rb"\x89PNG", "Png"),
    "JPEG": (rb"\xff\xd8\xff", "Jpeg"),
    "BMP": (rb"BM", "Bmp"),
    "WEBP": (rb"RIFF....WEBP", "WebP"),
    "AVIF": (rb"....ftyp.*avi[fs]", "Avif"),
    "PPM": (rb"P[1-6]\s", "Ppm"),
    "JPEG2000": (rb"....jP  |\xff\x4f\xff\x51", "Jpeg2K"),
    "GIF": (rb"GIF8", "Gif"),
}
"""Each format's signature, and the Pillow plugin that reads its header."""
_OTHER_FORMATS = {b"ftyphei": "HEIC", b"ftypmif1": "HEIF", b"JXL ": "JPEG XL", b"v/1\x01": "EXR"}


def find_images(folder: Path) -> list[Path]:
    """Every image below `folder`. Finding none is an error."""
    found = find_files(folder, IMAGE_SUFFIXES)
    if not found:
        raise CandleError(f"no images in {folder}; looked for PNG, JPEG, TIFF, WebP and BMP files")
    return found


@contextmanager
def _opened(data: bytes | Path, name: object) -> Iterator[tuple[IO[bytes], bool]]:
    """The file, and whether it is a TIFF."""
    # Most RAW files are TIFFs that would open, as their small preview.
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


def _picture(file: IO[bytes], name: object) -> PIL.Image.Image:
    """As `PIL.Image.open`, whose limit on size is lower than ours and can only be set globally."""
    start = file.read(32)
    file.seek(0)
    for kind, (signature, plugin) in _FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            importlib.import_module(f"PIL.{plugin}ImagePlugin")
            return PIL.Image.OPEN[kind][0](file, "")
    found = [kind for mark, kind in _OTHER_FORMATS.items() if mark in start]
    if found or Path(str(name)).suffix.lower() in UNREADABLE:
        raise unsupported(name, f"there is no decoder for {found[0] if found else 'its format'}")
    raise CandleError(f"cannot read {name}: it is damaged, or not an image")


def _header(picture: PIL.Image.Image, name: object) -> Header:
    for key in ("xmp", "XML:com.adobe.xmp"):  # Viewers turn by EXIF alone.
        picture.info.pop(key, None)
    try:
        # The base class reads the header alone; PNG's own method decodes the whole picture.
        orientation = PIL.Image.Image.getexif(picture).get(EXIF_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):
        orientation = None  # Damaged camera notes do not harm the pixels.
    return Header.of_stored(
        name,
        picture.size,
        picture.format or "",
        picture.mode,
        has_alpha=picture.has_transparency_data,
        orientation=orientation,
        profile=picture.info.get("icc_profile"),
    )


def read_header(data: bytes | Path, name: object = None) -> Header:
    name = data if name is None else name
    with _opened(data, name) as (file, is_tiff):
        return tiff.read_header(file, name) if is_tiff else _header(_picture(file, name), name)


def decode(data: bytes, name: object) -> Image:
    """A file's bytes as a uint8 or uint16 image, of its header's size. Alpha is dropped."""
    with _opened(data, name) as (file, is_tiff):
        if is_tiff:
            pixels, header, is_upright = tiff.decode(file, name)
        else:
            header, is_upright = _header(picture := _picture(file, name), name), False
            pixels = _pixels(picture, data, name)
        image = np.ascontiguousarray(pixels if is_upright else _upright(pixels, header.orientation))
    if size_of(image) != header.size:
        raise damaged(name)
    return image


def _pixels(picture: PIL.Image.Image, data: bytes, name: object) -> Image:
    """RGB, as stored. OpenCV keeps 16 bits, which Pillow does not; not all builds read AVIF."""
    if picture.format == "AVIF":
        return np.array(picture.convert("RGB"))
    flags = cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    image = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if image is None:
        raise damaged(name)
    if image.dtype not in (np.uint8, np.uint16):
        raise unsupported(name, f"it holds {image.dtype} samples")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def _upright(pixels: Image, orientation: int) -> Image:
    if orientation > 4:
        pixels = cv2.transpose(np.ascontiguousarray(pixels))
    axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return pixels if axis is None else cv2.flip(np.ascontiguousarray(pixels), axis)


def read_image(path: Path) -> Image:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise CandleError(f"cannot read {path}: {error.strerror}") from error


def is_opaque(data: bytes, name: object) -> bool:
    with _opened(data, name) as (file, is_tiff):
        if is_tiff:
            return tiff.is_opaque(file, name)
        return _picture(file, name).convert("RGBA").getchannel("A").getextrema()[0] == 255


def encode(image: Image, suffix: str, profile: bytes | None = None, quality: int = 95) -> bytes:
    """An image as a file's bytes. Floats are stored in 8 bits."""
    stored = convert(image, np.uint8) if image.dtype == np.float32 else image
    if suffix in (".tif", ".tiff"):  # OpenCV would drop the profile.
        buffer = io.BytesIO()
        tifffile.imwrite(buffer, stored, photometric="rgb", iccprofile=profile)
        return buffer.getvalue()
    # Naming a PNG compression level only makes OpenCV slower.
    options = [cv2.IMWRITE_JPEG_QUALITY, quality] if suffix == ".jpg" else []
    kinds = [cv2.IMAGE_METADATA_ICCP] if profile else []
    metadata = [np.frombuffer(profile, np.uint8)] if profile else []
    pixels = cv2.cvtColor(stored, cv2.COLOR_RGB2BGR)
    encoded, data = cv2.imencodeWithMetadata(suffix, pixels, kinds, metadata, options)
    if not encoded:
        width, height = size_of(image)
        raise CandleError(f"a {width}×{height} image does not fit a {suffix} file")
    return data.tobytes()


def write_image(path: Path, image: Image, profile: bytes | None = None) -> None:
    write_bytes(path, encode(image, path.suffix, profile))


def full_scale(dtype: DTypeLike) -> float:
    """The value of white."""
    return 256.0 ** np.dtype(dtype).itemsize - 1 if np.issubdtype(dtype, np.integer) else 1.0


def convert(image: Image, dtype: DTypeLike) -> Image:
    """The same picture in another type. Integers are rounded and clipped, never truncated."""
    if image.dtype == dtype:
        return image
    scaled = np.multiply(image, full_scale(dtype) / full_scale(image.dtype), dtype=np.float32)
    if np.issubdtype(dtype, np.integer):
        np.rint(np.clip(scaled, 0, full_scale(dtype), out=scaled), out=scaled)
    return scaled.astype(dtype, copy=False)


def to_float(image: Image) -> Image:
    return convert(image, np.float32)


def size_of(image: Image) -> Size:
    return image.shape[1], image.shape[0]


def resize(image: Image, size: Size) -> Image:
    """Shrink by averaging, or enlarge bilinearly."""
    if size == size_of(image):
        return image
    shrinks = size[0] <= image.shape[1] and size[1] <= image.shape[0]
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)


def scaled_size(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def shrink(image: Image, long_side: int) -> Image:
    """The image with no side over `long_side`."""
    return resize(image, scaled_size(size_of(image), min(1, long_side / max(size_of(image)))))
