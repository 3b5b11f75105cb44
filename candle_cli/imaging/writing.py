"""Writing image files."""

import io
from pathlib import Path

import cv2
import numpy as np
import tifffile

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, size_of
from candle_cli.storage.files import write_bytes


def encode(image: Image, suffix: str, profile: bytes | None = None, quality: int = 95) -> bytes:
    """Encode an image in the format of `suffix`. A float image is stored in 8 bits."""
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
