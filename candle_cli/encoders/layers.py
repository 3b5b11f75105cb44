"""The feature maps of any timm network: a transformer's blocks, or a pyramid's stages."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from candle_cli.errors import CandleError


class Layers:
    """Layers are counted from 0, as in timm. It holds the network, and does not own it."""

    def __init__(self, network: Any, name: str) -> None:
        described = getattr(network, "feature_info", None)
        self._layers = list(getattr(described, "info", described) or ())
        if not self._layers:
            raise CandleError(f"timm gives no feature maps of the encoder {name}")
        self._network = network
        self.widths: list[int] = [layer["num_chs"] for layer in self._layers]
        self.strides: list[int] = [int(layer["reduction"]) for layer in self._layers]
        self.is_pyramid = len(set(self.strides)) > 1
        published = network.pretrained_cfg
        is_fixed = published.get("fixed_input_size") and not getattr(
            network, "dynamic_img_size", False
        )
        self.fixed_size: Sequence[int] | None = published["input_size"][1:] if is_fixed else None
        """The only height and width that the network takes, as with Swin or BEiT."""

    def __len__(self) -> int:
        return len(self._layers)

    def __call__(self, image: Tensor, indices: Sequence[int], norm: bool = False) -> list[Tensor]:
        """B×C×h×w maps at rising `indices`. `norm` applies a transformer's final LayerNorm."""
        if self.fixed_size and tuple(image.shape[2:]) != tuple(self.fixed_size):
            image = F.interpolate(image, self.fixed_size, mode="bilinear", antialias=True)
        if not hasattr(self._network, "forward_intermediates"):
            return self._through_hooks(image, indices)
        return list(
            self._network.forward_intermediates(
                image, indices=list(indices), norm=norm, stop_early=True, intermediates_only=True
            )
        )

    def _through_hooks(self, image: Tensor, indices: Sequence[int]) -> list[Tensor]:
        maps: list[Tensor] = []
        hooks = []
        for layer in (self._layers[index] for index in indices):
            module = self._network.get_submodule(layer["module"])
            if layer.get("hook_type") == "forward_pre":
                hooks.append(module.register_forward_pre_hook(lambda _, x: maps.append(x[0])))
            else:
                hooks.append(module.register_forward_hook(lambda *call: maps.append(call[2])))
        try:
            self._network.forward_features(image)
        finally:
            for hook in hooks:
                hook.remove()
        return maps
