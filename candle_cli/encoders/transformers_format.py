"""DINOv2 and DINOv3 as transformers stores them: their names, folders and keys."""

import json
from pathlib import Path

import torch
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.storage.torch_files import rename_keys

_DINOV2_SIZES = {384: "small", 768: "base", 1024: "large", 1536: "giant"}
# By width, and whether the MLP is gated: Meta's name for the size, and timm's.
_DINOV3_SIZES = {
    (384, False): ("vits16", "small"),
    (384, True): ("vits16plus", "small_plus"),
    (768, False): ("vitb16", "base"),
    (1024, False): ("vitl16", "large"),
    (1280, True): ("vith16plus", "huge_plus"),
    (4096, True): ("vit7b16", "7b"),
}
# By the first stage's width, and the third stage's depth.
_CONVNEXT_SIZES = {(96, 9): "tiny", (96, 27): "small", (128, 27): "base", (192, 27): "large"}
ARCHITECTURES = (
    {
        f"facebook/dinov2-{theirs}{size}": f"vit_{size}_patch14_{ours}dinov2"
        for size in _DINOV2_SIZES.values()
        for theirs, ours in (("", ""), ("with-registers-", "reg4_"))
    }
    | {
        f"facebook/dinov3-{theirs}-pretrain-{data}": f"vit_{ours}_patch16_dinov3.{data}"
        for theirs, ours in _DINOV3_SIZES.values()
        for data in (("lvd1689m", "sat493m") if ours in ("large", "7b") else ("lvd1689m",))
    }
    | {
        f"facebook/dinov3-convnext-{size}-pretrain-lvd1689m": f"convnext_{size}.dinov3_lvd1689m"
        for size in _CONVNEXT_SIZES.values()
    }
)
"""Hub repositories, and the timm architectures that they fit."""

_TO_META = {
    r"^(model\.|encoder\.)?layer\.": "blocks.",
    r"^embeddings\.position_embeddings": "pos_embed",
    r"^embeddings\.patch_embeddings(\.projection)?": "patch_embed.proj",
    r"^embeddings\.": "",
    r"attention\.(output\.dense|o_proj)": "attn.proj",
    r"attention\.attention\.([qkv])\w+": r"attn.\1",
    r"attention\.([qkv])_proj": r"attn.\1",
    r"layer_scale(\d)\.lambda1": r"ls\1.gamma",
    r"^layernorm": "norm",
    "weights_in": "w12",
    "weights_out": "w3",
}
_CONVNEXT_TO_META = {
    r"^model\.": "",
    r"stages\.(\d)\.downsample_layers": r"downsample_layers.\1",
    r"\.layers\.": ".",
    "depthwise_conv": "dwconv",
    "pointwise_conv": "pwconv",
    "layer_norm": "norm",
}
_PLAIN_MLP = {"up_proj": "fc1", "down_proj": "fc2"}
_GATED_MLP = {"gate_proj": "w1", "up_proj": "w2", "down_proj": "w3"}


def name_of(path: Path) -> str:
    """The encoder that a downloaded repository, or a file in it, holds."""
    source = (path if path.is_dir() else path.parent) / "config.json"
    try:
        config = json.loads(source.read_bytes())
        if "pretrained_cfg" in config:  # A timm repository.
            return f"{config['architecture']}.{config['pretrained_cfg'].get('tag', '')}".rstrip(".")
        if config["model_type"] == "dinov3_convnext":
            size = _CONVNEXT_SIZES[config["hidden_sizes"][0], config["depths"][2]]
            return f"facebook/dinov3-convnext-{size}-pretrain-lvd1689m"
        kind, width = config["model_type"], config["hidden_size"]
        if kind == "dinov3_vit":
            size, _ = _DINOV3_SIZES[width, config.get("use_gated_mlp", False)]
            # The satellite models differ in their normalisation, and only the name shows that.
            data = "sat493m" if "sat493m" in str(path) else "lvd1689m"
            return f"facebook/dinov3-{size}-pretrain-{data}"
        family = {"dinov2": "dinov2", "dinov2_with_registers": "dinov2-with-registers"}[kind]
        return f"facebook/{family}-{_DINOV2_SIZES[width]}"
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise CandleError(
            f"cannot tell which encoder {path} holds. Give its timm name as the encoder's name, "
            "and the path as its file"
        ) from error


def as_meta(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename transformers' keys to Meta's, which timm can convert. Other weights are unchanged."""
    if any(key.endswith("stages.0.layers.0.depthwise_conv.weight") for key in weights):
        return rename_keys(weights, _CONVNEXT_TO_META)
    if "embeddings.cls_token" not in weights:
        return weights
    is_gated = any(".gate_proj." in key for key in weights)
    renames = _TO_META | (_GATED_MLP if is_gated else _PLAIN_MLP)
    if "embeddings.position_embeddings" not in weights:  # DINOv3.
        renames |= {"register_tokens": "storage_tokens"}
    # timm recognises DINOv2 by its mask token, and then drops it.
    renamed = rename_keys(weights, renames) | {"mask_token": torch.zeros(1)}
    for key in [key for key in renamed if ".attn.q." in key]:
        zero = torch.zeros_like(renamed[key])  # DINOv3's keys have no bias.
        parts = [renamed.pop(key.replace(".q.", f".{part}."), zero) for part in "qkv"]
        renamed[key.replace(".q.", ".qkv.")] = torch.cat(parts)
    return renamed
