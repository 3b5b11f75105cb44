"""The feature maps of any timm network: a transformer's blocks, or a pyramid's stages."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from candle_cli.errors import CandleError


def fixed_size(network: Any) -> tuple[int, ...] | None:
    """The only height and width that the network takes, as with Swin or BEiT."""
    published = network.pretrained_cfg
    is_fixed = published.get("fixed_input_size") and not getattr(network, "dynamic_img_size", False)
    return tuple(published["input_size"][1:]) if is_fixed else None


def _fitted(image: Tensor, network: Any) -> Tensor:
    size = fixed_size(network)
    if size is None or image.shape[2:] == size:
        return image
    return F.interpolate(image, size, mode="bilinear", antialias=True)


def pooled(network: Any, image: Tensor) -> Tensor:
    """One vector for each normalised image: CLIP's embedding, or the input of any other head."""
    features = network.forward_features(_fitted(image, network))
    is_clip = "clip" in network.pretrained_cfg["architecture"]
    return network.forward_head(features, pre_logits=not is_clip)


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
        self.fixed_size = fixed_size(network)

    def __len__(self) -> int:
        return len(self._layers)

    def __call__(self, image: Tensor, indices: Sequence[int], norm: bool = False) -> list[Tensor]:
        """B×C×h×w maps at rising `indices`. `norm` applies a transformer's final LayerNorm."""
        image = _fitted(image, self._network)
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
