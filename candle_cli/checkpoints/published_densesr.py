"""Converting the weights that DenseSR's authors published to candle's own DenseSR."""

from candle_cli.encoders.depth import DepthConfig
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.models.config import ModelConfig
from candle_cli.models.densesr import DenseSRConfig
from candle_cli.storage.torch_files import StateDict, rename_keys

_STEM = "input_proj.proj.0.weight"
_BIAS_TABLE = "conv.blocks.0.attn.relative_position_bias_table"
# Uformer, on which DenseSR is based, also has the first two of these keys.
_ONLY_DENSESR = (_STEM, _BIAS_TABLE, "Conv.weight", "densefusion1.content_encoder2.weight")
_COMPUTED_BUFFERS = ("relative_position_index", "hamming_lowpass", "hamming_highpass")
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
# The file cannot say which DINO it was trained with; DenseSR's test script uses this one.
_ENCODER = EncoderConfig(
    name="vit_large_patch14_dinov2.lvd142m",
    layers="last",
    tokens="normed",
    pixels_per_token=8,
    normalise=False,
)


def is_densesr(weights: StateDict) -> bool:
    return all(key in weights for key in _ONLY_DENSESR)


def from_densesr(saved: StateDict) -> tuple[ModelConfig, StateDict]:
    weights = {
        f"backbone.{key}": value.float().flatten(1) if value.shape[2:] == (1, 1) else value.float()
        for key, value in rename_keys(saved, _RENAMES).items()
        if not key.endswith(_COMPUTED_BUFFERS)
    }
    window = (round(len(saved[_BIAS_TABLE]) ** 0.5) + 1) // 2
    network = {
        "kind": "densesr",
        "width": len(saved[_STEM]),
        "window": window,
        # As in the commit that published the weights. Later commits use nearest.
        "token_resize": "bilinear",
    }
    config = ModelConfig(
        network=DenseSRConfig.parse(network, "DenseSR"),
        encoder=_ENCODER,
        depth=DepthConfig(upstream_quirks=True),
        working_size=(640, 480),
        tile=256,
    )
    return config, weights
