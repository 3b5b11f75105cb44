"""Other people's restoration networks, through spandrel."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.runtime.weight_files import read_weights


@dataclass(frozen=True)
class SpandrelRestorer:
    network: Any

    @classmethod
    def load(cls, path: Path, device: torch.device) -> "SpandrelRestorer":
        try:
            import spandrel
        except ImportError as error:
            raise CandleError(
                f"{path} is not a candle or DenseSR checkpoint; for other networks, "
                'pip install ".[third-party]"'
            ) from error
        weights = read_weights(path)
        try:
            network = spandrel.ModelLoader(device).load_from_state_dict(
                spandrel.canonicalize_state_dict(weights)
            )
        except Exception as error:  # Each architecture's detector fails in its own way.
            raise CandleError(f"{path} holds no network that candle or spandrel knows") from error
        shape = (network.scale, network.input_channels, network.output_channels)
        if not isinstance(network, spandrel.ImageModelDescriptor) or shape != (1, 3, 3):
            raise CandleError(f"{path} is not a network from RGB to RGB of the same size")
        return cls(network.eval())

    def prepare(self, overview: Tensor, geometry: Tensor | None) -> None:
        return None

    def restore(self, regions: Tensor, windows: Tensor | None, context: None) -> Tensor:
        return self.network(regions.contiguous())
