"""Reading depth and normal maps."""

from pathlib import Path

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, to_float
from candle_cli.imaging.reading import IMAGE_SUFFIXES, read_photo

MAP_SUFFIXES = IMAGE_SUFFIXES | {".npy"}


def _read_array(path: Path) -> Image:
    try:
        array = np.load(path, allow_pickle=False).astype(np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise CandleError(
            f"cannot read {path}: it is damaged, or not an array of numbers"
        ) from error
    if not np.isfinite(array).all():
        raise CandleError(f"{path} holds NaN or infinite values")
    return array.squeeze() if array.ndim > 2 else array


def _read_values(path: Path) -> Image:
    return to_float(read_photo(path, holds_colours=False).pixels)


def read_depth(path: Path) -> Image:
    """Read an H×W depth map, in any unit."""
    if path.suffix.lower() != ".npy":
        return _read_values(path)[..., 0].copy()
    depth = _read_array(path)
    if depth.ndim != 2:
        raise CandleError(f"{path} has the shape {depth.shape}; a depth map is H×W")
    return depth


def read_normals(path: Path) -> Image:
    """Read H×W×3 normals. Images, and arrays with no negative value, store (n + 1) / 2."""
    is_array = path.suffix.lower() == ".npy"
    normals = _read_array(path) if is_array else _read_values(path)
    if normals.ndim == 3 and normals.shape[0] == 3 and normals.shape[2] != 3:
        normals = np.ascontiguousarray(normals.transpose(1, 2, 0))
    if normals.ndim != 3 or normals.shape[2] != 3:
        raise CandleError(f"{path} has the shape {normals.shape}; a normal map is H×W×3 or 3×H×W")
    if normals.min() < 0 or np.allclose(np.linalg.norm(normals, axis=2), 1, atol=0.01):
        return normals
    return normals / (255 if normals.max() > 1 else 1) * 2 - 1
