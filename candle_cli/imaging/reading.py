"""Reading image files: their headers, their photos, or only the sRGB pixels that a viewer shows."""

import io
import mimetypes
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL.ExifTags import Base

from candle_cli.errors import CandleError
from candle_cli.imaging import decoders, tiff
from candle_cli.imaging.arrays import Image, size_of
from candle_cli.imaging.headers import Header, damaged, unsupported
from candle_cli.imaging.interpreting import as_photo, exif_in
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tags import EXIF_ERRORS, pillows_complaints
from candle_cli.imaging.writing import FORMATS
from candle_cli.storage.files import find_files

READABLE = {*FORMATS, ".mpo", ".pgm"}
RAW = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"}
# These are listed with the other images, so that the user gets an error and not a silent skip.
UNREADABLE = RAW | {".jxl", ".exr", ".hdr"}
IMAGE_SUFFIXES = READABLE | UNREADABLE


def find_images(folder: Path) -> list[Path]:
    """Every image below `folder`. Finding none is an error."""
    found = find_files(folder, IMAGE_SUFFIXES)
    if not found:
        raise CandleError(f"no images in {folder}; looked for PNG, JPEG, HEIC, TIFF and the like")
    return found


def read_header(data: bytes | Path, name: object = None) -> Header:
    """Read the header of a file, or of a file's bytes. Error messages call the file `name`."""
    name = data if name is None else name
    with _open_file(data, name) as file:
        return tiff.read_tiff_header(file, name) if tiff.is_tiff(file) else _open(file, name)[1]


def read_size(path: Path) -> Size:
    return read_header(path).size


def read_photo(path: Path, *, holds_colours: bool = True) -> Photo:
    with _open_file(path, path) as file:
        data = file.read()
    return decode_photo(data, path, holds_colours=holds_colours)


def read_image(path: Path) -> Image:
    """The sRGB pixels that a viewer shows, as uint8 or uint16."""
    return read_photo(path).shown()


def decode(data: bytes, name: object) -> Image:
    return decode_photo(data, name).shown()


def decode_photo(data: bytes, name: object, *, holds_colours: bool = True) -> Photo:
    """Decode a file's bytes. Error messages call the file `name`.

    The values of a mask or a depth map are not colours, so its profile and tags are not read.
    """
    with _open_file(data, name) as file:
        if tiff.is_tiff(file):
            samples, header, info, is_upright = tiff.decode_tiff(file, name)
        else:
            (opened, header), is_upright = _open(file, name), False
            info = opened.info | {"code_points": decoders.code_points(opened, data)}
            samples = decoders.decode_samples(opened, data)
        if samples.dtype not in (np.uint8, np.uint16):
            raise unsupported(name, f"it holds {samples.dtype} samples")
        samples = np.atleast_3d(samples if is_upright else _upright(samples, header.orientation))
        if size_of(samples) != header.size:
            raise damaged(name)
        return as_photo(samples, header, info if holds_colours else {}, name)


@contextmanager
def _open_file(data: bytes | Path, name: object) -> Iterator[IO[bytes]]:
    """Yield the open file. Decoders' errors become `CandleError`s."""
    # Most RAW files are valid TIFFs, and would be read as their small preview image.
    if Path(str(name)).suffix.lower() in RAW:
        raise CandleError(f"{name} is a camera RAW file; develop it to a 16-bit TIFF or PNG first")
    try:
        with io.BytesIO(data) if isinstance(data, bytes) else data.open("rb") as file:
            yield file
    except (MemoryError, cv2.error) as error:
        if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
            raise unsupported(name, f"OpenCV refuses it ({error.err})") from error
        raise CandleError(f"cannot read {name}: not enough memory for its pixels") from error
    except (OSError, EOFError, RuntimeError, *EXIF_ERRORS) as error:
        if cause := getattr(error, "strerror", None):
            raise CandleError(f"cannot read {name}: {cause}") from error
        if bits := re.search(r"cannot handle (\d+)-bit", str(error)):
            raise unsupported(name, f"it is a {bits[1]}-bit JPEG") from error
        raise damaged(name) from error


def _open(file: IO[bytes], name: object) -> tuple[Any, Header]:
    """Open any file but a TIFF."""
    if not (opener := decoders.find_opener(file)):
        if (mimetypes.guess_type(str(name))[0] or "").startswith("video/"):
            raise CandleError(f"{name} is a video; save its frames as images first")
        if Path(str(name)).suffix.lower() in UNREADABLE:
            raise unsupported(name, "there is no decoder for its format")
        raise CandleError(f"cannot read {name}: it is damaged, or not an image")
    with pillows_complaints():  # Damaged EXIF does not affect the pixels. `as_photo` reports it.
        opened, orientation = opener(file, ""), None
        if opened.format in ("JPEG", "MPO") and opened.info.get("jfif_unit") not in (1, 2):
            opened.info.pop("dpi", None)  # Pillow has guessed it.
        with suppress(*EXIF_ERRORS):
            orientation = exif_in(opened.info).get(Base.Orientation)
    return opened, Header.of_stored(
        name,
        opened.size,
        opened.format,
        opened.mode,
        has_alpha=opened.has_transparency_data,
        orientation=orientation,
        is_deep=decoders.is_deep(opened),
    )


def _upright(samples: NDArray[Any], orientation: int) -> NDArray[Any]:
    samples = np.ascontiguousarray(samples)
    if orientation > 4:
        samples = cv2.transpose(samples)
    axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return samples if axis is None else cv2.flip(samples, axis)
