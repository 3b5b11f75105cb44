"""Short training runs on the miniature, which the experiments compare."""

import hashlib
import os
from pathlib import Path

import torch

import candle_cli
from candle_cli.encoders.dino import Encoder
from candle_cli.training.history import validated
from candle_cli.training.state import RunState

RECIPE = Path(__file__).parent / "small.toml"
SEEDS = (1, 2, 3)
PRECISION = os.environ.get("PRECISION", "auto")
"""bf16 is faster on a CPU that has it."""


def remember_tokens():
    """Runs see the same pictures again and again, and the encoder is half of a run's cost."""
    encode, known = Encoder.forward, {}

    def forward(encoder, images, *_):
        if images.is_meta:
            return encode(encoder, images)
        keys = [(encoder.config, hashlib.sha1(image.numpy().copy()).digest()) for image in images]
        if new := [number for number, key in enumerate(keys) if key not in known]:
            tokens = torch.stack(encode(encoder, images[new]), 1).half()
            known.update(zip((keys[number] for number in new), tokens, strict=True))
        layers = torch.stack([known[key].float() for key in keys], 1)
        return [layer.contiguous(memory_format=torch.channels_last) for layer in layers]

    Encoder.forward = forward


def trained(data, folder, seed, *settings):
    """The validations of a run, which is trained unless it is already done."""
    overrides = [f"seed={seed}", f"precision={PRECISION}", *settings]
    candle_cli.train(data, folder, RECIPE, overrides=overrides, device="cpu", resume=True)
    return validated(RunState.read(folder)[0].history)
