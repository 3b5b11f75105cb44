"""Patch-wise cosine similarity between the features of an input and of its ground truth."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import FeatureMaps
from candle_cli.imaging.arrays import Image, resize
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.tensors import to_tensor
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress

WORST_FRACTION = 0.1


@dataclass(frozen=True)
class FeatureImages:
    """The last layer's features for one pair, as images for features.png."""

    input_pca: Image
    gt_pca: Image
    similarity: Image


@dataclass(frozen=True)
class Consistency:
    layers: list[dict[str, float]]
    """For each layer: `layer`, `mean`, `worst` and `unrelated` (NaN if there is only one scene)."""
    examples: list[FeatureImages]

    def document(self) -> dict[str, Any]:
        last = {key: value for key, value in self.layers[-1].items() if key != "layer"}
        return last | {"layers": self.layers}


class SampledLayers:
    """Extracts four layers: evenly spaced ones of a transformer, or the last four of a CNN."""

    def __init__(self, name: str, file: Path | None, side: int, device: torch.device) -> None:
        self.network = pretrained.load_pretrained(name, file).to(device)
        self.layers = FeatureMaps(self.network, name)
        self.side, self.device = side, device
        depth = len(self.layers)
        if not self.layers.is_pyramid:
            self.indices = sorted({max(0, depth * quarter // 4 - 1) for quarter in (1, 2, 3, 4)})
            self.numbers = [index + 1 for index in self.indices]
        else:
            self.indices = self.numbers = list(range(depth))[-4:]

    @torch.inference_mode()
    def __call__(self, image: Image) -> list[Tensor]:
        """One C×h×w map of unit vectors for each layer."""
        batch = pretrained.normalise(
            to_tensor(resize(image, (self.side, self.side)), self.device), self.network
        )
        maps = self.layers(batch, self.indices)
        return [F.normalize(features[0], dim=0) for features in maps]


def mean_and_worst(similarity: Tensor) -> tuple[float, float]:
    """The mean over all patches, and the mean over the least similar 10%."""
    ordered = similarity.flatten().sort().values
    worst = ordered[: max(1, round(WORST_FRACTION * len(ordered)))]
    return float(ordered.mean()), float(worst.mean())


def shared_pca(first: Tensor, second: Tensor) -> list[Image]:
    """Two C×h×w maps as RGB images. They share one PCA basis and scale, so colours match."""
    rows = torch.cat([first.flatten(1), second.flatten(1)], 1).T.cpu()
    centred = rows - rows.mean(0)
    projected = (centred @ torch.linalg.svd(centred, full_matrices=False).Vh[:3].T).numpy()
    low, high = np.quantile(projected, [0.01, 0.99], axis=0)
    colours = np.clip((projected - low) / (high - low + 1e-9), 0, 1).astype(np.float32)
    return list(colours.reshape(2, *first.shape[1:], 3))


def measure_consistency(
    features: SampledLayers,
    pairs: Sequence[tuple[ImageFile, ImageFile]],
    scenes: Sequence[str],
    shown: Sequence[int],
    progress: Progress,
) -> Consistency:
    """Compare each input with its ground truth, and keep images of the `shown` pairs.

    As a control, `unrelated` compares each input with the ground truth of the previous scene.
    """
    order = sorted(range(len(pairs)), key=scenes.__getitem__)
    decoded = map_ahead(lambda index: [image.read() for image in pairs[index]], order, 2)
    last_scene = scenes[order[-1]]
    has_control = scenes[order[0]] != last_scene
    gt = unrelated = features(pairs[order[-1]][1].read())
    table, examples = [], {}
    for images, index in zip(progress.track("comparing", decoded, len(order)), order, strict=True):
        if scenes[index] != last_scene:
            unrelated, last_scene = gt, scenes[index]
        source, gt = map(features, images)
        similarities = [(a * b).sum(0) for a, b in zip(source, gt, strict=True)]
        controls = [
            float((a * b).sum(0).mean()) if has_control else np.nan
            for a, b in zip(source, unrelated, strict=True)
        ]
        table.append([(*mean_and_worst(s), c) for s, c in zip(similarities, controls, strict=True)])
        if index in shown:
            input_pca, gt_pca = shared_pca(source[-1], gt[-1])
            examples[index] = FeatureImages(input_pca, gt_pca, similarities[-1].cpu().numpy())
    layers = [
        {"layer": number, **dict(zip(("mean", "worst", "unrelated"), row, strict=True))}
        for number, row in zip(features.numbers, np.mean(table, 0).tolist(), strict=True)
    ]
    return Consistency(layers, [examples[index] for index in shown])
