"""The networks behind LPIPS and FID, with their official weights, for images of any size."""

import warnings
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.tensors import to_tensor
from candle_cli.imaging.tiling import strips
from candle_cli.metrics.metric import UnavailableError
from candle_cli.runtime.devices import choose_device, tf32
from candle_cli.storage.files import cache_folder
from candle_cli.storage.hashing import text_hash
from candle_cli.storage.torch_files import load_strictly, read_weights

_URLS = {
    "alexnet": "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth",
    "inception": (
        "https://github.com/mseitzer/pytorch-fid/releases/download/fid_weights/"
        "pt_inception-2015-12-05-6726825d.pth"
    ),
}
_STRIDES = (4, 8, 16, 16, 16)
"""The stride of each of the five AlexNet layers that LPIPS uses."""
_HALO = 112
"""The margin around a block. It covers AlexNet's receptive field, and is a multiple of 16."""


def find_metric_weights(name: str, folder: Path | None) -> Path | None:
    """The file of `alexnet` or `inception` in `folder` or, by default, in the download cache."""
    candidates = (
        (folder or cache_folder() / "metrics") / f"{name}{suffix}"
        for suffix in (".safetensors", ".pth")
    )
    return next((path for path in candidates if path.is_file()), None)


def fetch_metric_weights(name: str, folder: Path | None, *, show_progress: bool = False) -> Path:
    """Like `find_metric_weights`, but without a `folder` a missing file is downloaded."""
    path = find_metric_weights(name, folder)
    if path is None and folder is not None:
        raise UnavailableError(
            f"no {name}.safetensors or {name}.pth in {folder}; get {_URLS[name]}"
        )
    if path is None:
        path = cache_folder() / "metrics" / f"{name}.pth"
        checksum = Path(_URLS[name]).stem.rpartition("-")[2]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.hub.download_url_to_file(_URLS[name], str(path), checksum, progress=show_progress)
        except (OSError, RuntimeError) as error:
            raise UnavailableError(
                f"cannot download {_URLS[name]}; save it as {name}.pth in a folder, and name the "
                "folder with --metric-weights or CANDLE_METRIC_WEIGHTS"
            ) from error
    return path


def load_lpips(folder: Path | None) -> Any:
    """LPIPS v0.1 on AlexNet."""
    path = fetch_metric_weights("alexnet", folder)
    weights = read_weights(path)
    import lpips

    with warnings.catch_warnings(action="ignore"):  # It uses torchvision's old arguments.
        network = lpips.LPIPS(net="alex", pretrained=False, pnet_rand=True, verbose=False)
    # lpips cannot read its own calibration file with newer torch.
    calibration = read_weights(Path(lpips.__file__).parent / "weights/v0.1/alex.pth")
    heads = nn.ModuleDict({f"lin{index}": head for index, head in enumerate(network.lins)})
    load_strictly(heads, calibration, "the lpips package is damaged")
    # Load every AlexNet weight. A layer left random would give plausible but wrong scores.
    trunk = nn.Sequential(*(layer for part in network.net.children() for layer in part))
    features = {
        key.removeprefix("features."): value
        for key, value in weights.items()
        if key.startswith("features.")
    }
    load_strictly(trunk, features, f"{path} is not torchvision's AlexNet")
    return network.eval().requires_grad_(False)


def load_inception(folder: Path | None) -> nn.Module:
    """pytorch-fid's Inception. It takes B×3×299×299 in [0, 1]."""
    path = fetch_metric_weights("inception", folder)
    weights = read_weights(path)
    from pytorch_fid import inception

    # InceptionV3 has no argument for a weights file, and would download its own.
    with mock.patch.object(inception, "load_state_dict_from_url", return_value=weights):
        try:
            network: nn.Module = inception.InceptionV3(resize_input=False)
        except RuntimeError as error:
            raise CandleError(f"{path} is not pytorch-fid's Inception") from error
    return network.eval().requires_grad_(False)


class LpipsDistance:
    """LPIPS, computed block by block to limit memory. The value equals that of the whole image.

    Each block is run with a margin, and the margin is then cropped from its feature maps.
    """

    def __init__(self, weights: Path | None, device: torch.device, block: int = 768) -> None:
        self.network, self.device, self.block = load_lpips(weights).to(device), device, block

    @torch.inference_mode()
    def __call__(self, result: Image, gt: Image) -> float:
        with tf32(self.device, enabled=False):  # TF32 would change the fourth decimal.
            return self._distance(result, gt)

    def _distance(self, result: Image, gt: Image) -> float:
        totals, counts = np.zeros(len(_STRIDES)), np.zeros(len(_STRIDES))
        for rows, columns in product(*(strips(side, self.block) for side in gt.shape[:2])):
            padded = tuple(
                slice(max(0, span.start - _HALO), span.stop + _HALO) for span in (rows, columns)
            )
            layers = zip(self._features(result[padded]), self._features(gt[padded]), strict=True)
            for layer, ((a, b), stride) in enumerate(zip(layers, _STRIDES, strict=True)):
                inner = [
                    slice(
                        (span.start - view.start) // stride, -((view.start - span.stop) // stride)
                    )
                    for span, view in zip((rows, columns), padded, strict=True)
                ]
                distances = self.network.lins[layer]((a - b).square())[0, 0, inner[0], inner[1]]
                totals[layer] += float(distances.sum())
                counts[layer] += distances.numel()
        return float((totals / counts).sum())

    def _features(self, image: Image) -> list[Tensor]:
        maps = self.network.net(self.network.scaling_layer(to_tensor(image, self.device) * 2 - 1))
        return [
            features / (features.square().sum(1, keepdim=True).sqrt() + 1e-10) for features in maps
        ]


class InceptionFeatures:
    """The 2048 features of an image that FID compares."""

    def __init__(self, weights: Path | None, device: torch.device) -> None:
        self.network, self.device = load_inception(weights).to(device), device
        self._cache: dict[str, NDArray[np.float32]] = {}

    @torch.inference_mode()
    def __call__(self, image: Image) -> NDArray[np.float32]:
        # Resize without antialiasing, as pytorch-fid does. One channel at a time saves memory.
        planes = [
            F.interpolate(
                to_tensor(image[..., channel, None], self.device), (299, 299), mode="bilinear"
            )
            for channel in range(3)
        ]
        small = torch.cat(planes, 1)
        # Cache the features, because many results share one ground truth image.
        key = text_hash(small.cpu().numpy().tobytes())
        if key not in self._cache:
            with tf32(self.device, enabled=False):
                self._cache[key] = self.network(small)[0].flatten().cpu().numpy().copy()
        return self._cache[key]


def load_network(name: str, weights: Path | None, device: str) -> Callable[..., Any]:
    # Building a network draws random numbers. Leave a training run's RNG unchanged.
    with torch.random.fork_rng(devices=[]):
        kind = LpipsDistance if name == "alexnet" else InceptionFeatures
        return kind(weights, choose_device(device))


def frechet_distance(first: ArrayLike, second: ArrayLike) -> float:
    """FID between two N×D arrays of features, each with at least two rows.

    The trace of √(Σ₁Σ₂) is the sum of the singular values of a·bᵀ, for centred and scaled a and b.
    That needs no matrix square root, which is slow and turns complex on small sets.
    """
    x, y = (np.asarray(features, np.float64) for features in (first, second))
    a, b = _covariance_root(x), _covariance_root(y)
    scale = np.square(x.mean(0) - y.mean(0)).sum() + np.square(a).sum() + np.square(b).sum()
    distance = float(scale - 2 * np.linalg.svd(a @ b.T, compute_uv=False).sum())
    return distance if distance > 1e-12 * scale else 0.0


def _covariance_root(rows: NDArray[np.float64]) -> NDArray[np.float64]:
    """A matrix R, at most D×D, for which RᵀR is the covariance of the rows."""
    return np.asarray(np.linalg.qr((rows - rows.mean(0)) / np.sqrt(len(rows) - 1), mode="r"))
