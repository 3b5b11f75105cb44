"""LPIPS and FID features of images of any size, in bounded memory."""

import hashlib
from contextlib import AbstractContextManager
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from candle_cli.imaging.images import Image
from candle_cli.imaging.tensors import to_tensor
from candle_cli.imaging.tiling import strips
from candle_cli.metrics.networks import load_inception, load_lpips

_STRIDES = (4, 8, 16, 16, 16)
_HALO = 112
"""Covers AlexNet's receptive field, and is a multiple of its largest stride."""


def _in_full_precision() -> AbstractContextManager[None]:
    # TF32, which a GPU's convolutions use by default, would move the fourth decimal.
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=False)


class LpipsDistance:
    """The whole image's value. Each block keeps only its own part of the feature maps."""

    def __init__(self, weights: Path | None, device: torch.device, block: int = 768) -> None:
        self.network, self.device, self.block = load_lpips(weights).to(device), device, block

    @torch.inference_mode()
    def __call__(self, prediction: Image, gt: Image) -> float:
        totals, counts = np.zeros(len(_STRIDES)), np.zeros(len(_STRIDES))
        for rows, columns in product(*(strips(side, self.block) for side in gt.shape[:2])):
            seen = tuple(
                slice(max(0, span.start - _HALO), span.stop + _HALO) for span in (rows, columns)
            )
            layers = zip(self._features(prediction[seen]), self._features(gt[seen]), strict=True)
            for layer, ((a, b), stride) in enumerate(zip(layers, _STRIDES, strict=True)):
                own = [
                    slice(
                        (span.start - view.start) // stride, -((view.start - span.stop) // stride)
                    )
                    for span, view in zip((rows, columns), seen, strict=True)
                ]
                distances = self.network.lins[layer]((a - b).square())[0, 0, own[0], own[1]]
                totals[layer] += float(distances.sum())
                counts[layer] += distances.numel()
        return float((totals / counts).sum())

    def _features(self, image: Image) -> list[Tensor]:
        with _in_full_precision():
            maps = self.network.net(
                self.network.scaling_layer(to_tensor(image, self.device) * 2 - 1)
            )
        return [
            features / (features.square().sum(1, keepdim=True).sqrt() + 1e-10) for features in maps
        ]


class InceptionFeatures:
    def __init__(self, weights: Path | None, device: torch.device) -> None:
        self.network, self.device = load_inception(weights).to(device), device
        self._seen: dict[bytes, NDArray[np.float32]] = {}

    @torch.inference_mode()
    def __call__(self, image: Image) -> NDArray[np.float32]:
        # As pytorch-fid resizes, without antialiasing. A channel at a time, to spare memory.
        planes = [
            F.interpolate(
                to_tensor(image[..., channel, None], self.device), (299, 299), mode="bilinear"
            )
            for channel in range(3)
        ]
        small = torch.cat(planes, 1)
        # Many results share a truth, and every run of a comparison shares them all.
        key = hashlib.sha256(small.cpu().numpy().tobytes()).digest()
        if key not in self._seen:
            with _in_full_precision():
                self._seen[key] = self.network(small)[0].flatten().cpu().numpy().copy()
        return self._seen[key]
