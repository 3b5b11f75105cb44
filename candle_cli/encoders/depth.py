"""Surface normals and 3D points, from a depth model or from maps on disk."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import cv2
import numpy as np
import torch

from candle_cli.data.maps import read_depth, read_normals
from candle_cli.encoders import hub
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, resize, size_of, to_working_size
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tensors import CPU
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.settings import Settings
from candle_cli.storage.files import cache_folder, write_array
from candle_cli.storage.hashing import content_hash, sampled_hash, text_hash

FIELD_OF_VIEW = np.radians(60)
_MODEL_FILES = (
    ("config.json",),
    ("preprocessor_config.json",),
    ("model.safetensors", "pytorch_model.bin"),
)
_USE_MAPS = "or give precomputed depth maps (--maps, or depth/ in a data set)"


class DepthConfig(Settings):
    model: str = "depth-anything/Depth-Anything-V2-Large-hf"
    """A hub name or a local folder. It runs only on images that have no depth map."""
    upstream_quirks: bool = False
    """Reproduce the rounding and the skewed normals that the published DenseSR was trained on."""


def _unit(vectors: Image) -> Image:
    return vectors / (np.linalg.norm(vectors, axis=2, keepdims=True) + 1e-6)


def geometry_from_depth(depth: Image, *, upstream_quirks: bool = False) -> Image:
    """Return H×W×6 unit normals and points. `depth` must cover a whole image, and not a crop."""
    depth = (depth - depth.min()) / max(float(np.ptp(depth)), 1e-12) * 255
    if upstream_quirks:
        depth = np.floor(depth)
    slopes = [cv2.Sobel(depth, cv2.CV_32F, *order, ksize=5) for order in ((1, 0), (0, 1))]
    normals = _unit(np.dstack([*slopes, -np.ones_like(depth)]))
    if upstream_quirks:  # Stored as bytes, then read back without dividing by 255.
        normals = _unit(2 * np.floor((normals + 1) / 2 * 255) - 1)

    height, width = depth.shape
    focal = width / (2 * np.tan(FIELD_OF_VIEW / 2))
    across, down = ((np.arange(side) - (side - 1) / 2) / focal for side in (width, height))
    points = np.dstack([across * depth, down[:, None] * depth, depth])
    return np.dstack([normals, points / max(2 * float(depth.mean()), 1e-6)]).astype(np.float32)


def read_geometry(path: Path, size: Size, depth: DepthConfig | None, order: str = "xyz") -> Image:
    """Geometry at `size`, from a depth map. If `depth` is None, from normals in `order`."""
    if depth is None:
        normals = _unit(resize(read_normals(path), size))
        if order == "xyz":
            return normals
        if normals[..., 0].min() < -0.1 < normals[..., 2].min():  # z is never negative.
            raise CandleError(
                f"{path} seems to hold x, y, z. This network's maps hold z, y, x, as its "
                "repository's depth2normal.py saves them; make them with that script"
            )
        return normals[..., ::-1].copy()
    return geometry_from_depth(
        resize(read_depth(path), size), upstream_quirks=depth.upstream_quirks
    )


def depth_folder(name: str) -> Path | None:
    """The folder that a depth model's name stands for, or None for a name on the hub."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).exists()
    return None if is_hub_name else Path(name)


def is_on_disk(name: str) -> bool:
    if folder := depth_folder(name):
        return folder.is_dir()
    return all(hub.cached_file(name, names) for names in _MODEL_FILES)


def fetch_depth_model(name: str) -> Path:
    """The folder of a depth model. One from the hub is downloaded, unless it is in the cache."""
    advice = f"Name a local folder that holds the depth model (--depth-model), {_USE_MAPS}"
    if folder := depth_folder(name):
        if not folder.is_dir():
            raise CandleError(f"there is no depth model at {name}.\n{advice}")
        return folder
    files = [
        hub.cached_file(name, names) or hub.download_file(name, names, advice)
        for names in _MODEL_FILES
    ]
    return files[-1].parent


class DepthEstimator:
    """Depth Anything V2, or any depth model that transformers can load."""

    def __init__(self, name: str, device: torch.device = CPU) -> None:
        try:
            import transformers
        except ImportError as error:
            raise CandleError(
                f'depth estimation needs pip install ".[depth]", {_USE_MAPS}'
            ) from error
        folder = fetch_depth_model(name)
        transformers.logging.disable_progress_bar()
        try:
            # A checkpoint may name the repository, so its remote code must never run.
            with redirect_stdout(sys.stderr):
                self.processor, self.network = (
                    kind.from_pretrained(folder, trust_remote_code=False)
                    for kind in (
                        transformers.AutoImageProcessor,
                        transformers.AutoModelForDepthEstimation,
                    )
                )
        except Exception as error:  # Hub and folder failures share no exception type.
            raise CandleError(
                f"cannot load the depth model {name} ({type(error).__name__}); "
                f"name a local folder that holds it (--depth-model), {_USE_MAPS}"
            ) from error
        self.network.to(device).eval()

    @torch.inference_mode()
    def __call__(self, image: Image) -> Image:
        """Relative inverse depth, at the image's size."""
        inputs = self.processor(
            images=convert(image, np.uint8), return_tensors="pt", input_data_format="channels_last"
        )
        depth = self.network(**inputs.to(self.network.device)).predicted_depth[0]
        return resize(depth.float().cpu().numpy(), size_of(image))


def cached_depth_maps(
    images: Sequence[Path], model: str, size: Size | None, device: torch.device, progress: Progress
) -> dict[Path, Path]:
    """The cached depth map of each training image. The model is loaded only if a map is missing."""
    source = content_hash(Path(model)) if Path(model).is_dir() else model
    maps = {}
    for image in images:
        key = text_hash(repr((sampled_hash(image), source, size)))
        maps[image] = cache_folder() / "depth" / f"{key}.npy"
    if missing := [image for image in images if not maps[image].is_file()]:
        estimate = DepthEstimator(model, device)
        for image in progress.track("estimating depth", missing, len(missing)):
            pixels = read_image(image)
            write_array(maps[image], estimate(to_working_size(pixels, size) if size else pixels))
    return maps
