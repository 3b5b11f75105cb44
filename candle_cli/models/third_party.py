"""Other people's restoration networks, through spandrel."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.errors import CandleError
from candle_cli.runtime.schema import Settings


class SpandrelConfig(Settings):
    """spandrel reads the sizes from the weights, so the network can only start from some."""

    kind: Literal["spandrel"] = "spandrel"
    architecture: str = ""

    dino: ClassVar[bool] = False
    geometry: ClassVar[str] = "none"

    def build(self, token_width: int, weights: Mapping[str, Tensor] | None) -> nn.Module:
        if not weights:
            raise CandleError("a spandrel network starts from its weights; name them with --init")
        inner = {key.removeprefix("network."): value for key, value in weights.items()}
        return SpandrelNetwork(detect(inner))


def detect(weights: dict[str, Tensor]) -> Any:
    """spandrel's descriptor of the network that these weights belong to."""
    import spandrel

    return spandrel.ModelLoader().load_from_state_dict(weights)


class SpandrelNetwork(nn.Module):
    """Calls the network as its descriptor does, but with gradients and without a clamp."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__()
        self.network = descriptor.model
        self._call, self._sizes = descriptor._call_fn, descriptor.size_requirements

    def forward(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        beside, below = self._sizes.get_padding(width, height)
        padded = F.pad(image, (0, beside, 0, below), mode="replicate")
        return self._call(self.network, padded)[..., :height, :width]
