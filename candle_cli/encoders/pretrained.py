"""Frozen pretrained networks, through timm. An encoder is never swapped for another."""

import logging
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from candle_cli.errors import CandleError, first_line
from candle_cli.runtime.files import cache_folder
from candle_cli.runtime.weight_files import load_strictly, read_weights

DINOV3_LARGE = "vit_large_patch16_dinov3.lvd1689m"
DINOV2_SMALL = "facebook/dinov2-small"
CLIP = "vit_base_patch16_clip_quickgelu_224.openai"
RESNET = "resnet50.a1_in1k"

# Hub repositories in transformers' format, and the timm architectures that they fit.
_TRANSFORMERS_FORMAT = {
    f"facebook/dinov2-{size}": f"vit_{size}_patch14_dinov2" for size in ("small", "base", "large")
}
_TRANSFORMERS_KEYS = {
    r"embeddings\.position_embeddings": "pos_embed",
    r"embeddings\.patch_embeddings\.projection": "patch_embed.proj",
    r"embeddings\.": "",
    r"encoder\.layer": "blocks",
    r"attention\.output\.dense": "attn.proj",
    r"attention\.attention": "attn",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
}


def build_untrained(name: str) -> Any:
    import timm  # Takes seconds, and networks without an encoder never need it.

    architecture = _TRANSFORMERS_FORMAT.get(name, name.removeprefix("timm/"))
    if not timm.is_model(architecture):
        raise CandleError(f"unknown encoder {name}; use a timm name, or {DINOV2_SMALL}")
    options: dict[str, Any] = {}
    if "vit" in architecture:
        # timm would pool DINOv3 by average; retrieval wants the class token.
        options = {"dynamic_img_size": True, "dynamic_img_pad": True, "global_pool": "token"}
    try:
        return timm.create_model(architecture, pretrained=False, **options)
    except (AssertionError, RuntimeError, TypeError) as error:
        raise CandleError(f"cannot build the encoder {name}: {first_line(error)}") from error


def offline_path(name: str) -> Path:
    """Where a user may put an encoder's weights, so that nothing is downloaded."""
    return cache_folder() / "encoders" / f"{name.rpartition('/')[2]}.safetensors"


def _repository(name: str) -> str:
    return name if "/" in name else f"timm/{name}"


def local_weights(name: str) -> Path | None:
    """The encoder's weights, if they are on this disk already."""
    from huggingface_hub import try_to_load_from_cache

    if offline_path(name).is_file():
        return offline_path(name)
    cached = try_to_load_from_cache(_repository(name), "model.safetensors")
    return Path(cached) if isinstance(cached, str) else None


def _download(name: str, remedy: str) -> Path:
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # It logs every retry.
    try:
        return Path(hf_hub_download(_repository(name), "model.safetensors"))
    except Exception as error:  # Refusals, proxies and offline mode share no exception type.
        raise CandleError(
            f"cannot download {_repository(name)} from huggingface.co ({type(error).__name__}).\n"
            f"Save its model.safetensors as {offline_path(name)}{remedy}"
        ) from error


def find_weights(name: str, file: Path | None = None, remedy: str = "") -> Path:
    """`file`, or else the published weights. `remedy` ends a failed download's message."""
    if file and not file.is_file():
        raise CandleError(f"no weights for {name} at {file}")
    return file or local_weights(name) or _download(name, remedy)


def load_pretrained(name: str, file: Path | None = None, remedy: str = "") -> Any:
    """The named network, frozen."""
    network: nn.Module = build_untrained(name)
    file = find_weights(name, file, remedy)
    load_strictly(network, _as_timm(read_weights(file), network), f"{file} does not hold {name}")
    return network.eval().requires_grad_(False)


def _as_timm(weights: dict[str, Tensor], network: nn.Module) -> dict[str, Tensor]:
    """Accept timm's own files, transformers' DINOv2, and the makers' original releases."""
    from timm.models import eva, vision_transformer

    if "embeddings.mask_token" in weights:
        return _from_transformers(weights)
    if weights.keys() == network.state_dict().keys():
        return weights
    if isinstance(network, eva.Eva):
        return eva.checkpoint_filter_fn(weights, network)
    if isinstance(network, vision_transformer.VisionTransformer):
        return vision_transformer.checkpoint_filter_fn(weights, network)
    return weights


def _from_transformers(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    renamed = {}
    for key, value in weights.items():
        for pattern, replacement in _TRANSFORMERS_KEYS.items():
            key = re.sub(pattern, replacement, key)
        renamed[key] = value
    del renamed["mask_token"]
    for key in [key for key in renamed if ".query." in key]:
        parts = [renamed.pop(key.replace("query", part)) for part in ("query", "key", "value")]
        renamed[key.replace("query", "qkv")] = torch.cat(parts)
    return renamed


def normalise(image: Tensor, network: Any) -> Tensor:
    """Apply the mean and deviation that the network was trained with."""
    mean, deviation = (
        image.new_tensor(network.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std")
    )
    return (image - mean) / deviation
