"""`--compile` with torch's real backend. It needs a C++ compiler and takes minutes."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch

from candle_cli.imaging.reading import read_image
from tests.runs import column, last

pytestmark = pytest.mark.skipif(
    not os.environ.get("CANDLE_TEST_INDUCTOR"), reason="CANDLE_TEST_INDUCTOR is not set"
)

NETWORK = """
from torch import nn
from candle_cli.models.restormer.block import TransformerBlock

class OneBlock(nn.Module):
    size_multiple, channels_last = 1, True

    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 3, 3, padding=1)
        self.block = TransformerBlock(8, heads=2, expansion=2.66)

    def forward(self, image):
        return image + self.head(self.block(self.stem(image)))
"""
RECIPE = """
log_every = 1
model = {working_size = [48, 32], network = {kind = "block.py:OneBlock"}}
stages = [{name = "only", crop = 16, steps = 10, batch = 2, rate = 1e-3}]
"""


def kernels_made():
    from torch._inductor import metrics

    return metrics.generated_kernel_count


@pytest.mark.usefixtures("data")
def test_inductor_trains_and_infers_as_the_plain_network_does(candle, monkeypatch):
    monkeypatch.setattr(torch.compiler.config, "force_disable_caches", True)
    Path("block.py").write_text(NETWORK)
    Path("block.toml").write_text(RECIPE)
    train = "train data --recipe block.toml"
    infer = "infer data/input --weights plain/last.safetensors --code block.py --bit-depth 16"
    for command, folders in ((train, ("plain", "compiled")), (infer, ("images", "fast"))):
        before = kernels_made()
        candle(f"{command} --device cpu -o {folders[0]}")
        candle(f"{command} --device cpu -o {folders[1]} --compile")
        assert kernels_made() > before

    losses = np.array([column(run, "loss") for run in ("plain", "compiled")], float)
    plain, compiled = last("plain").weights, last("compiled").weights
    images = [[read_image(p) for p in sorted(Path(f).glob("*.png"))] for f in ("images", "fast")]
    differences = {
        "loss": np.ptp(losses, axis=0).max(),
        "weight": max((plain[key] - compiled[key]).abs().max().item() for key in plain),
        "pixel": np.ptp(images, axis=0).max() / 65535,
    }
    print("largest differences:", differences)
    assert max(differences.values()) < 1e-4
