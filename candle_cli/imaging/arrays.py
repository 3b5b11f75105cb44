"""Images as NumPy arrays: their value ranges, and resizing.

Everywhere in candle, an image is an H×W×3 RGB array, upright as a viewer shows it. Its dtype gives
its range: 0 to 255 for uint8, 0 to 65535 for uint16, and 0 to 1 for float32.
"""

from typing import Any, TypeAlias

import cv2
import numpy as np
from numpy.typing import DTypeLike, NDArray

from candle_cli.imaging.sizes import Size, scaled_size, size_within_area

Image: TypeAlias = NDArray[Any]


def full_scale(dtype: DTypeLike) -> float:
    """The value of white in this dtype."""
    return 256.0 ** np.dtype(dtype).itemsize - 1 if np.issubdtype(dtype, np.integer) else 1.0


def convert(image: Image, dtype: DTypeLike) -> Image:
    """The same image in another dtype. Integers are rounded and clipped, never truncated."""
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


def shrink(image: Image, long_side: int) -> Image:
    """Downscale the image so that no side is longer than `long_side`. It is never enlarged."""
    return resize(image, scaled_size(size_of(image), min(1, long_side / max(size_of(image)))))


def to_working_size(image: Image, size: Size) -> Image:
    """Resize for training as the paper does: to exactly `size`, transposed for a portrait."""
    height, width = image.shape[:2]
    return resize(image, (min(size), max(size)) if height > width else (max(size), min(size)))


def downscale_to_area(image: Image, size: Size) -> Image:
    """Resize for inference: keep the aspect ratio, and have no more pixels than `size` has."""
    return resize(image, size_within_area(size_of(image), size))
