"""A backbone and its optional refiner: what a checkpoint holds."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.candle.network import CandleConfig
from candle_cli.models.densesr.network import DenseSRConfig
from candle_cli.models.nafnet import NafNetConfig
from candle_cli.models.priors import Priors

NetworkConfig = CandleConfig | DenseSRConfig | NafNetConfig


class Model(nn.Module):
    """B×3×H×W in [0, 1] to the same shape, at any size. The result is float32 and unclamped."""

    def __init__(
        self, network: NetworkConfig, refiner: NafNetConfig | None, token_width: int
    ) -> None:
        super().__init__()
        self.backbone = network.build(token_width)
        self.refiner = refiner.build() if refiner else None
        self.multiple = network.multiple
        self.refiner_multiple = refiner.multiple if refiner else 1
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, image: Tensor, priors: Priors, refine: bool = True) -> Tensor:
        restored = run_padded(self.backbone, self.multiple, image, priors)
        if self.refiner is not None and refine:
            # Eq. 10. Its outer clip is left to the caller, where it cannot stop a gradient.
            restored = run_padded(self.refiner, self.refiner_multiple, restored, Priors())
        return restored


def run_padded(network: nn.Module, multiple: int, image: Tensor, priors: Priors) -> Tensor:
    """Extend the bottom and right edges to a `multiple`, and keep the priors in register."""
    height, width = image.shape[2:]
    below, beside = -height % multiple, -width % multiple
    if below or beside:
        whole = image.new_tensor([[0, 0, 1, 1]])
        centres, halves = (whole if priors.windows is None else priors.windows).chunk(2, 1)
        growth = halves * image.new_tensor([beside / width, below / height])
        priors = replace(
            priors,
            windows=torch.cat([centres + growth, halves + growth], 1).expand(len(image), -1),
            overview=image if priors.overview is None else priors.overview,
        )
        image = F.pad(image, (0, beside, 0, below), mode="replicate")
    restored = network(image.contiguous(memory_format=torch.channels_last), priors)
    return restored[..., :height, :width].float()
