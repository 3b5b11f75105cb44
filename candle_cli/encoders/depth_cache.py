"""Depth maps for training images, estimated once and kept."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import torch

from candle_cli.data.pairs import file_fingerprint
from candle_cli.encoders.geometry import DepthEstimator
from candle_cli.encoders.locations import content_hash
from candle_cli.imaging.arrays import to_working_size
from candle_cli.imaging.io import read_image
from candle_cli.imaging.sizes import Size
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import cache_folder, write_array


def cached_depth_maps(
    images: Sequence[Path], model: str, size: Size, device: torch.device, progress: Progress
) -> dict[Path, Path]:
    """Each image's depth map, kept by content. The model is loaded only if a map is missing."""
    source = content_hash(Path(model)) if Path(model).is_dir() else model
    maps = {}
    for image in images:
        key = hashlib.sha256(repr((file_fingerprint(image), source, size)).encode())
        maps[image] = cache_folder() / "depth" / f"{key.hexdigest()}.npy"
    if missing := [image for image in images if not maps[image].is_file()]:
        estimate = DepthEstimator(model, device)
        for image in progress.track("estimating depth", missing, len(missing)):
            write_array(maps[image], estimate(to_working_size(read_image(image), size)))
    return maps
