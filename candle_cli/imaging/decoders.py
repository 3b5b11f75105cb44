"""Which library opens and decodes each format. TIFF has a module of its own.

Pillow reads every header. It decodes at most 8 bits of colour, so other libraries take over there.
"""

from collections.abc import Callable
from typing import IO, Any

import cv2
import imagecodecs
import numpy as np
import PIL.Image
import pillow_heif
from numpy.typing import NDArray

from candle_cli.imaging import png
from candle_cli.imaging.arrays import convert, full_scale

_FORMATS = ("PNG", "JPEG", "BMP", "WEBP", "AVIF", "PPM", "JPEG2000", "GIF")


def find_opener(file: IO[bytes]) -> Callable[[IO[bytes], str], Any] | None:
    """What opens a file of this format. `PIL.Image.open` would refuse our largest images."""
    start = file.read(64)
    file.seek(0)
    PIL.Image.init()
    if pillow_heif.get_file_mimetype(start).startswith("image/hei") and b"avif" not in start:
        return pillow_heif.HeifImageFile
    for kind in _FORMATS:
        factory, accepts = PIL.Image.OPEN.get(kind, (None, None))
        if accepts and accepts(start) is True:
            return png.open_header if kind == "PNG" else factory
    return None


def is_deep(opened: Any) -> bool | None:
    match opened.format:
        case "PNG":
            return ";16" in opened.tile[0].args
        case "HEIF":
            return bool(opened.info["bit_depth"] > 8)
        case "PPM":
            return opened.mode == "I" or (_ppm_white(opened) or 0) > 255
    return None if opened.format in ("AVIF", "JPEG2000") else False


def code_points(opened: Any, data: bytes) -> tuple[int, int] | None:
    """The numbers by which a PNG, HEIC or AVIF file may name its primaries and its tone curve."""
    info = opened.info
    if opened.format == "AVIF":  # Pillow does not show them, but an AVIF is a HEIF file.
        info = pillow_heif.open_heif(data).info
    if named := info.get("nclx_profile"):
        return named["color_primaries"], named["transfer_characteristics"]
    return info.get("code_points")


def decode_samples(opened: Any, data: bytes) -> NDArray[Any]:
    """Grey, RGB or CMYK samples, and then any alpha, not yet turned upright."""
    if opened.format == "PNG":  # libpng would warn about many a harmless colour profile.
        return imagecodecs.png_decode(png.only_pixels(data))
    if opened.format == "HEIF":
        return np.array(pillow_heif.open_heif(data, convert_hdr_to_8bit=False))
    if opened.format in ("JPEG", "MPO", "BMP", "PPM") and opened.mode not in ("CMYK", "RGBA"):
        return _by_opencv(opened, data)
    if opened.format == "JPEG2000" and opened.mode in ("L", "LA", "I;16", "RGB", "RGBA"):
        return _to_full_range(imagecodecs.jpeg2k_decode(data), opened)  # It applies any profile.
    if opened.format == "AVIF" and not opened.is_animated:
        samples = imagecodecs.avif_decode(data)
        return _to_full_range(samples, opened) if samples.dtype == np.uint16 else samples
    mode = "RGBA" if opened.has_transparency_data else "RGB"
    return np.array(opened if opened.mode in ("L", "CMYK") else opened.convert(mode))


def _by_opencv(opened: Any, data: bytes) -> NDArray[Any]:
    """OpenCV is the fastest, and lets other threads run."""
    colours = cv2.IMREAD_GRAYSCALE if opened.mode == "L" else cv2.IMREAD_COLOR_RGB
    flags = colours | cv2.IMREAD_ANYDEPTH | cv2.IMREAD_IGNORE_ORIENTATION
    samples = cv2.imdecode(np.frombuffer(data, np.uint8), flags)
    if samples is None:
        raise EOFError
    white = _ppm_white(opened) if opened.format == "PPM" else None
    # OpenCV scales only the 8-bit samples that are written as text.
    if white and not (samples.dtype == np.uint8 and opened.tile[0].codec_name == "ppm_plain"):
        return convert(samples / np.float32(white), samples.dtype)
    return samples


def _ppm_white(opened: Any) -> int | None:
    """The value of white, unless the samples fill their bytes."""
    arguments = opened.tile[0].args
    return arguments[1] if isinstance(arguments, tuple) else None


def _to_full_range(samples: NDArray[Any], opened: Any) -> NDArray[Any]:
    """imagecodecs does not say how many bits it decoded, so compare with Pillow's scaled pixels."""
    scaled, stored = (
        np.atleast_3d(each)[::8, ::8].max(2) for each in (np.asarray(opened), samples)
    )
    shown = scaled / full_scale(scaled.dtype)
    whites = (2**bits - 1 for bits in range(8 * samples.itemsize, 0, -1) if 2**bits > samples.max())
    white = min(whites, key=lambda white: np.abs(stored / white - shown).mean())
    return convert(samples / np.float32(white), samples.dtype)
