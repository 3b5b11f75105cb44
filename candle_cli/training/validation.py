"""Scoring the weights on held-out examples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from candle_cli.imaging.images import Image, convert, shrink
from candle_cli.imaging.tensors import to_image
from candle_cli.metrics.fidelity import MAX_PSNR, colour_error, psnr, ssim
from candle_cli.training.distributed import Cluster
from candle_cli.training.samples import as_tensors
from candle_cli.training.sources import Source
from candle_cli.training.step import TrainingStep

SHOWN = 6


@dataclass(frozen=True)
class Validation:
    scores: dict[str, float]
    """psnr, ssim, colour, and the count of images."""
    pictures: list[list[Image]]
    """A few rows of input, result and truth."""


@torch.no_grad()
def validate(learner: TrainingStep, sources: Sequence[Source], cluster: Cluster) -> Validation:
    """Each process takes every n-th example, with no padding, so that each counts once."""
    examples = [(source, index) for source in sources for index in range(len(source))]
    mine = examples[cluster.rank :: cluster.size]
    rows = []
    pictures: list[list[Image]] = []
    for number, (source, index) in enumerate(mine):
        example = source.whole(index)
        batch = {key: value[None].to(learner.device) for key, value in as_tensors(example).items()}
        restored = np.nan_to_num(to_image(learner.restore(learner.published.eval(), batch)))
        result, truth = convert(restored, np.uint8), convert(example.truth, np.uint8)
        rows.append(
            [min(psnr(result, truth), MAX_PSNR), ssim(result, truth), colour_error(result, truth)]
        )
        if number % max(1, len(mine) // SHOWN) == 0 and len(pictures) < SHOWN:
            pictures.append([shrink(image, 384) for image in (example.input, result, truth)])
    table = torch.tensor(rows, dtype=torch.float32, device=learner.device).reshape(-1, 3)
    totals, counts = cluster.sum(torch.stack([table.nansum(0), table.isfinite().sum(0)]))
    scores = dict(zip(("psnr", "ssim", "colour"), (totals / counts).tolist(), strict=True))
    return Validation(scores | {"count": int(counts[0])}, pictures)
