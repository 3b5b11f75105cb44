"""Reading and writing pictures.

Above this module an image is an H×W×3 RGB array, upright as a viewer shows it. Its type gives its
range: uint8 and uint16 span the whole type, as stored, and float32 spans 0 to 1.
"""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import cv2
import numpy as np
import PIL.Image
import tifffile
from numpy.typing import DTypeLike, NDArray

from candle_cli.errors import CandleError
from candle_cli.runtime.files import find_files, write_bytes

Image: TypeAlias = NDArray[Any]
Size: TypeAlias = tuple[int, int]
"""Width, then height."""

MAX_PIXELS = 256_000_000
READABLE = {".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".tif", ".tiff", ".webp", ".bmp", ".ppm"}
RAW = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"}
# Found like any photo, so that they are refused by name instead of being passed over.
UNREADABLE = RAW | {".heic", ".heif", ".avif", ".jxl"}
IMAGE_SUFFIXES = READABLE | UNREADABLE

_EXIF_ORIENTATION = 0x0112

PIL.Image.MAX_IMAGE_PIXELS = None  # MAX_PIXELS is our limit, and has a clearer message.
warnings.filterwarnings("ignore", module=r"PIL\.TiffImagePlugin")  # Damaged camera notes.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


@dataclass(frozen=True)
class Header:
    """What a file says about itself, read without decoding it."""

    size: Size
    format: str
    mode: str
    has_alpha: bool
    orientation: int
    profile: bytes | None
    """The ICC profile, if it still describes the pixels once they are RGB."""


def find_images(folder: Path) -> list[Path]:
    """Every image below `folder`. Finding none is an error."""
    found = find_files(folder, IMAGE_SUFFIXES)
    if not found:
        raise CandleError(f"no images in {folder}; looked for PNG, JPEG, TIFF, WebP and BMP files")
    return found


@contextmanager
def _opened(data: bytes | Path, name: object) -> Iterator[PIL.Image.Image]:
    suffix = Path(str(name)).suffix.lower()
    # Most RAW files are TIFFs that would open, as their small preview.
    if suffix in RAW:
        raise CandleError(f"{name} is a camera RAW file; develop it to a 16-bit TIFF or PNG first")
    try:
        with PIL.Image.open(io.BytesIO(data) if isinstance(data, bytes) else data) as picture:
            yield picture
    except (OSError, ValueError, SyntaxError) as error:
        if suffix in UNREADABLE:
            raise _needs_converting(name) from error
        cause = getattr(error, "strerror", None) or "it is damaged, or not an image"
        raise CandleError(f"cannot read {name}: {cause}") from error


def _needs_converting(name: object) -> CandleError:
    return CandleError(f"cannot read the format of {name}; convert it to PNG, TIFF or JPEG first")


def read_header(data: bytes | Path, name: object = None) -> Header:
    name = name or data
    with _opened(data, name) as picture:
        width, height = picture.size
        if width * height > MAX_PIXELS:
            raise CandleError(
                f"{name} is {width}×{height}, over the limit of {MAX_PIXELS // 10**6} "
                "megapixels; shrink or split it"
            )
        # The base class reads the header alone; PNG's own method decodes the whole picture.
        orientation = PIL.Image.Image.getexif(picture).get(_EXIF_ORIENTATION, 1)
        # Pillow has already turned the size of a TIFF.
        sideways = orientation in (5, 6, 7, 8) and picture.format != "TIFF"
        profile = picture.info.get("icc_profile")
        return Header(
            size=(height, width) if sideways else (width, height),
            format=picture.format or "",
            mode=picture.mode,
            has_alpha=picture.has_transparency_data,
            orientation=orientation,
            profile=profile if profile and profile[16:20] == b"RGB " else None,
        )


def decode(data: bytes, name: object) -> Image:
    """A file's bytes as a uint8 or uint16 image. Alpha is dropped."""
    read_header(data, name)
    image = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR | cv2.IMREAD_ANYDEPTH)
    if image is None:
        if Path(str(name)).suffix.lower() in UNREADABLE:
            raise _needs_converting(name)
        raise CandleError(f"cannot read {name}: it is cut off or damaged")
    if image.dtype not in (np.uint8, np.uint16):
        raise CandleError(f"{name} holds {image.dtype} samples; convert it to 8 or 16 bits")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB, dst=image)


def read_image(path: Path) -> Image:
    try:
        return decode(path.read_bytes(), path)
    except OSError as error:
        raise CandleError(f"cannot read {path}: {error.strerror}") from error


def is_opaque(data: bytes, name: object) -> bool:
    with _opened(data, name) as picture:
        return picture.convert("RGBA").getchannel("A").getextrema()[0] == 255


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
