"""The DenseSR authors' `.pth`. Foreign key names live here and nowhere else."""

import re
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.store import Checkpoint, ForeignCheckpointError
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.encoders.geometry import DepthConfig
from candle_cli.models.config import ModelConfig
from candle_cli.models.densesr.network import DenseSRConfig
from candle_cli.runtime.records import TrainingRecord
from candle_cli.runtime.weight_files import read_weights

_RECOMPUTED = ("relative_position_index", "hamming_lowpass", "hamming_highpass")
_RENAMES = {
    r"^input_proj\.proj": "stem",
    r"^output_proj\.proj\.0": "head",
    r"^dowsample_(\d)\.conv\.0": r"down.\1",
    r"^upsample_(\d)\.deconv\.0": r"up.\1",
    r"^Conv\.": "inject.",
    r"^conv\.blocks": "bottleneck",
    r"^(en|de)coderlayer_(\d)\.blocks": r"\1coder.\2",
    **{f"^densefusion{number}": f"fusion.{number - 1}" for number in (1, 2, 3)},
    r"mlp\.linear1\.0": "feed_forward.0",
    r"mlp\.dwconv\.0": "feed_forward.2",
    r"mlp\.linear2\.0": "feed_forward.4",
    r"CAB\.CA\.conv_du": "channel_gate.gate",
    r"CAB\.": "channel_gate.",
    r"attn\.qkv\.to_q": "attention.query",
    r"attn\.qkv\.to_kv": "attention.key_value",
    r"attn\.proj": "attention.close",
    r"attn\.relative_position_bias_table": "attention.relative_bias",
    "hr_channel_compressor": "compress_fine",
    "lr_channel_compressor": "compress_coarse",
    "content_encoder2": "high",
    "content_encoder": "low",
}
# The file cannot say which DINO it was trained with; upstream's test script uses this one.
_ENCODER = EncoderConfig(
    name="vit_large_patch14_dinov2.lvd142m",
    layers="last",
    tokens="normed",
    pixels_per_token=8,
    normalise=False,
)


def _rename(key: str) -> str:
    key = key.removeprefix("module.")
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return f"backbone.{key}"


def read_upstream_densesr(path: Path) -> Checkpoint:
    saved: dict[str, Any] = read_weights(path)
    weights = {
        _rename(key): value.flatten(1) if value.shape[2:] == (1, 1) else value
        for key, value in saved.get("state_dict", saved).items()
        if hasattr(value, "shape") and not key.endswith(_RECOMPUTED)
    }
    table = weights.get("backbone.bottleneck.0.attention.relative_bias")
    if table is None:
        raise ForeignCheckpointError(f"{path} is neither a candle checkpoint nor DenseSR's")
    config = ModelConfig(
        network=DenseSRConfig(window=(round(len(table) ** 0.5) + 1) // 2),
        encoder=_ENCODER,
        depth=DepthConfig(upstream_quirks=True),
        working_size=(640, 480),
    )
    return Checkpoint(config, weights, TrainingRecord())
