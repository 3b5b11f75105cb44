"""Reading other projects' weights: DenseSR's, and those of any network that spandrel knows."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from candle_cli.encoders.depth import DepthConfig
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.errors import CandleError, name_some
from candle_cli.models.config import ModelConfig
from candle_cli.models.densesr import DenseSRConfig
from candle_cli.models.external import (
    SpandrelConfig,
    SpandrelNetwork,
    detect_architecture,
    load_descriptor,
)
from candle_cli.runtime.progress import Progress
from candle_cli.storage.torch_files import StateDict, by_prefix, read_weights, state_dicts

# The keys under which training scripts save a state dict, in order of preference.
_USUAL_KEYS = (
    "model_state_dict",
    "state_dict",
    "params_ema",
    "params-ema",
    "params",
    "model",
    "net",
)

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


def read_foreign(path: Path, progress: Progress) -> tuple[ModelConfig, StateDict]:
    """The config and weights of the network in the file. No code in the file is ever run."""
    saved = read_weights(path)
    try:
        return _convert(saved, path, progress)
    except CandleError as error:
        raise CandleError(f"{path}: {error}") from error


def _convert(
    saved: dict[str, Any], path: Path, progress: Progress
) -> tuple[ModelConfig, StateDict]:
    if {"format_version", "run", "learner"} <= saved.keys():
        last = path.with_name("last.safetensors")
        raise CandleError(f"this is a run's resume state; its weights are in {last}")
    tables = dict(state_dicts(saved))
    if not tables:
        raise CandleError(
            "it holds no state dict. Anything more than tensors is skipped, and never run"
        )
    convert, found = from_densesr, _networks(tables, is_densesr)
    if not found:
        convert, found = from_spandrel, _networks(tables, detect_architecture)
    if not found:
        largest = max(tables.values(), key=len)
        keys = name_some(largest, 2)
        raise CandleError(
            f"it holds no network that candle or spandrel knows (its keys are {keys}).\n"
            "For your own, load the weights into the module, and call candle_cli.load(module)"
        )
    place, prefix = chosen = _choose(list(found))
    # The file may hold a larger network of which only this part is known, so name the rest.
    left_out = [_place_name(other) for other in found if other != chosen]
    left_out += [_place_name((place, key)) for key in tables[place] if not key.startswith(prefix)]
    if left_out:
        progress.notice(
            f"{path}: took {_place_name(chosen)}, and left out {name_some(left_out, 3)}"
        )
    return convert(found[chosen])


def _networks(
    tables: dict[str, StateDict], is_known: Callable[[StateDict], object]
) -> dict[tuple[str, str], StateDict]:
    """Find each known network. The key is (its state dict's place in the file, its key prefix)."""
    found: dict[tuple[str, str], StateDict] = {}
    for place, table in tables.items():
        for prefix, weights in by_prefix(table):
            is_inside = any(place == where and prefix.startswith(outer) for where, outer in found)
            if not is_inside and is_known(weights):
                found[place, prefix] = weights
    return found


def _choose(networks: list[tuple[str, str]]) -> tuple[str, str]:
    """Prefer a network under one of the usual keys. Among several there, prefer the EMA."""
    usual = ([each for each in networks if each[0] == place] for place in _USUAL_KEYS)
    networks = next(filter(None, usual), networks)
    emas = [each for each in networks if "ema" in _place_name(each).lower()]
    if len(emas or networks) > 1:
        raise CandleError(
            f"it holds several networks ({name_some(map(_place_name, networks))}); "
            "save the one that you want in a file of its own"
        )
    return (emas or networks)[0]


def _place_name(parts: Iterable[str]) -> str:
    return "/".join(filter(None, parts)).rstrip(".") or "the top level"


def _rename(key: str) -> str:
    for pattern, replacement in _RENAMES.items():
        key = re.sub(pattern, replacement, key)
    return f"backbone.{key}"


def is_densesr(weights: StateDict) -> bool:
    return all(key in weights for key in _ONLY_DENSESR)


def from_densesr(saved: StateDict) -> tuple[ModelConfig, StateDict]:
    weights = {
        _rename(key): value.float().flatten(1) if value.shape[2:] == (1, 1) else value.float()
        for key, value in saved.items()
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
    )
    return config, weights


def from_spandrel(saved: StateDict) -> tuple[ModelConfig, StateDict]:
    """The file does not give a working size or a tile, so the defaults are used."""
    descriptor = load_descriptor(saved)
    weights = SpandrelNetwork(descriptor).state_dict(prefix="backbone.")
    config = ModelConfig(network=SpandrelConfig(architecture=descriptor.architecture.id))
    return config, weights
