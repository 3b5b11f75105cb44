"""The frozen encoder whose tokens guide the networks: DINO, or any other network in timm."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt, field_validator, model_validator
from torch import Tensor, nn

from candle_cli.encoders import pretrained
from candle_cli.errors import CandleError
from candle_cli.runtime.settings import Settings

_PYRAMID_STRIDE = 16
_DOWNLOAD_ADVICE = (
    ", or name a local file (--encoder-weights FILE; in a recipe, model.encoder.file). "
    "A new model can use DINOv2 instead: --set model.encoder.name=vit_large_patch14_dinov2.lvd142m"
)


class EncoderConfig(Settings):
    name: str = pretrained.DINOV3_LARGE
    file: Path | None = None
    """Local weights for `name`, as a file or a folder, instead of a download."""
    layers: (
        Literal["quarters", "last"] | Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    ) = "quarters"
    """Blocks, counted from 1: four that are evenly spaced, the last four, or those listed. For a
    pyramid such as ConvNeXt these are stages, and both words mean the last four."""
    tokens: Literal["unit", "last-normed", "normed"] = "unit"
    """`unit` scales the raw hidden states to unit length. `last-normed` first applies the final
    LayerNorm to the last block's (CANDLE). `normed` applies only that LayerNorm, to all (DenseSR).
    """
    pixels_per_token: PositiveInt | None = None
    """Resize the image so that a token covers this many pixels. By default, the patch size."""
    grid: PositiveInt | None = None
    """Instead, resize every image to about grid² tokens."""
    normalise: bool = True
    """ImageNet normalisation. The published DenseSR was trained without it."""

    @field_validator("file")
    @classmethod
    def _expand_home(cls, file: Path | None) -> Path | None:
        return file and Path(os.path.expanduser(file))

    @model_validator(mode="before")
    @classmethod
    def _accept_local_repository(cls, settings: Any) -> Any:
        """`name` may be a downloaded repository, as in transformers' `from_pretrained`."""
        if isinstance(settings, dict) and isinstance(settings.get("name"), str):
            name, file = pretrained.split_download(settings["name"])
            if file:
                return settings | {"name": name, "file": settings.get("file") or file}
        return settings


class Encoder(nn.Module):
    """Maps B×3×H×W in [0, 1] to a B×`width`×h×w map of tokens for each layer.

    A pyramid's stages are resampled to one grid, and padded with zeros to the widest one's width.
    """

    def __init__(self, config: EncoderConfig, network: Any) -> None:
        super().__init__()
        self.config = config
        self.network = network.requires_grad_(False)
        self._maps = FeatureMaps(network, config.name)
        self.layers = self._choose_layers()
        self.width = max(self._maps.widths[layer - 1] for layer in self.layers)
        self.patch = _PYRAMID_STRIDE if self._maps.is_pyramid else self._maps.strides[0]
        self.eval()

    def _choose_layers(self) -> list[int]:
        depth, chosen = len(self._maps), self.config.layers
        if chosen == "quarters" and not self._maps.is_pyramid:
            return [max(1, depth * quarter // 4) for quarter in (1, 2, 3, 4)]
        if isinstance(chosen, str):  # With fewer than four, the first is repeated.
            return [max(1, layer) for layer in range(depth - 3, depth + 1)]
        if list(chosen) != sorted(set(chosen)) or chosen[-1] > depth:
            raise CandleError(
                f"model.encoder.layers must be ascending, and lie between 1 and {depth}"
            )
        return list(chosen)

    def train(self, mode: bool = True) -> Self:
        """Stay in eval mode, even inside a model that is being trained."""
        return super().train(False)

    @classmethod
    def load(cls, config: EncoderConfig) -> "Encoder":
        return cls(config, pretrained.load_pretrained(config.name, config.file, _DOWNLOAD_ADVICE))

    @classmethod
    def untrained(cls, config: EncoderConfig) -> "Encoder":
        """The architecture with random weights, to measure its cost."""
        return cls(config, pretrained.build_untrained(config.name))

    def forward(self, image: Tensor, side: int | None = None) -> list[Tensor]:
        """If `side` is given, it overrides the configured `grid`."""
        kind = "cpu" if image.is_meta else image.device.type
        grid, layers = self._grid(image, side or self.config.grid), sorted(set(self.layers))
        norm = self.config.tokens == "normed" and not self._maps.is_pyramid
        # DINOv3's activations overflow fp16, so under fp16 autocast the encoder runs in fp32.
        mixed = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16
        with torch.autocast(kind, torch.bfloat16, enabled=mixed):
            maps = self._maps(self._prepare(image, grid), [layer - 1 for layer in layers], norm)
        with torch.autocast(kind, enabled=False):
            if self.config.tokens == "last-normed" and layers[-1] == len(self._maps):
                maps[-1] = self._maps.through_final_norm(maps[-1].float())
            tokens = [self._as_tokens(features.float(), grid) for features in maps]
        return [tokens[layers.index(layer)] for layer in self.layers]

    def _grid(self, image: Tensor, side: int | None) -> list[int]:
        height, width = image.shape[2:]
        span: float = self.config.pixels_per_token or self.patch
        if side:
            span = max((height * width) ** 0.5, max(height, width) / 4) / side
        return [max(1, round(length / span)) for length in (height, width)]

    def _prepare(self, image: Tensor, grid: list[int]) -> Tensor:
        stride = max(self._maps.strides)
        size = self._maps.fixed_input_size or [
            max(1, round(cells * self.patch / stride)) * stride for cells in grid
        ]
        shrinks = size[0] < image.shape[2]
        image = F.interpolate(
            image, size, mode="bilinear", antialias=shrinks, align_corners=not shrinks
        )
        return pretrained.normalise(image, self.network) if self.config.normalise else image

    def _as_tokens(self, features: Tensor, grid: list[int]) -> Tensor:
        if list(features.shape[2:]) != grid:
            mode = "area" if features.shape[2] > grid[0] else "bilinear"
            features = F.interpolate(features, grid, mode=mode)
        features = features.contiguous(memory_format=torch.channels_last)
        if self.config.tokens != "normed":
            features = F.normalize(features)
        elif self._maps.is_pyramid:  # It has no final LayerNorm that fits every stage.
            features = F.layer_norm(features.movedim(1, -1), features.shape[1:2]).movedim(-1, 1)
        if missing := self.width - features.shape[1]:
            features = F.pad(features, (0, 0, 0, 0, 0, missing))
        return features


def fixed_input_size(network: Any) -> tuple[int, ...] | None:
    """The only height and width that the network takes, as with Swin or BEiT."""
    published = network.pretrained_cfg
    is_fixed = published.get("fixed_input_size") and not getattr(network, "dynamic_img_size", False)
    return tuple(published["input_size"][1:]) if is_fixed else None


def _resize_if_fixed(image: Tensor, network: Any) -> Tensor:
    size = fixed_input_size(network)
    if size is None or image.shape[2:] == size:
        return image
    return F.interpolate(image, size, mode="bilinear", antialias=True)


def pooled_features(network: Any, image: Tensor) -> Tensor:
    """One vector for each normalised image: CLIP's embedding, or the input of any other head."""
    features = network.forward_features(_resize_if_fixed(image, network))
    is_clip = "clip" in network.pretrained_cfg["architecture"]
    return network.forward_head(features, pre_logits=not is_clip)


class FeatureMaps:
    """The feature maps of any timm network: a transformer's blocks, or a pyramid's stages.

    Layers are counted from 0, as in timm. This is not an `nn.Module`, so it has no parameters.
    """

    def __init__(self, network: Any, name: str) -> None:
        described = getattr(network, "feature_info", None)
        self._layers = list(getattr(described, "info", described) or ())
        if not self._layers:
            raise CandleError(f"timm gives no feature maps of the encoder {name}")
        self._network = network
        self.widths: list[int] = [layer["num_chs"] for layer in self._layers]
        self.strides: list[int] = [int(layer["reduction"]) for layer in self._layers]
        self.is_pyramid = len(set(self.strides)) > 1
        self.fixed_input_size = fixed_input_size(network)

    def __len__(self) -> int:
        return len(self._layers)

    def __call__(self, image: Tensor, indices: Sequence[int], norm: bool = False) -> list[Tensor]:
        """B×C×h×w maps at ascending `indices`. `norm` applies a transformer's final LayerNorm."""
        image = _resize_if_fixed(image, self._network)
        if not hasattr(self._network, "forward_intermediates"):
            return self._through_hooks(image, indices)
        return list(
            self._network.forward_intermediates(
                image, indices=list(indices), norm=norm, stop_early=True, intermediates_only=True
            )
        )

    def through_final_norm(self, features: Tensor) -> Tensor:
        """A pyramid, or a transformer that normalises only after pooling, has no such layer."""
        norm = None if self.is_pyramid else getattr(self._network, "norm", None)
        return norm(features.movedim(1, -1)).movedim(-1, 1) if norm else features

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
