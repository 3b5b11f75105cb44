"""Small pictures, data sets and models for the tests."""

import os
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import cv2
import numpy as np
import torch

from candle_cli.imaging.arrays import convert, to_float
from candle_cli.imaging.writing import write_image
from candle_cli.models.config import ModelConfig

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "candle_cli"]
TINY_ENCODER = "test_vit"
TINY_RECIPE = """\
validate_every = 100
log_every = 1

[model]
working_size = [48, 32]
tile = 32

[model.network]
widths = [8, 8, 16, 16]
blocks = [1, 1, 1, 1]
heads = [1, 1, 2, 2]
refinement_blocks = 0
prompt_channels = []

[model.encoder]
name = "test_vit"
layers = [1, 2, 3, 4]

[[stages]]
name = "first"
crop = 16
steps = 2
batch = 2
rate = 2e-3

[[stages]]
name = "second"
crop = 32
steps = 4
batch = 2
rate = 1e-3
"""
TINY_REFINER = {"width": 4, "encoders": [1], "middle": 1, "decoders": [1]}
SET_REFINER = "model.refiner={width=4,encoders=[1],middle=1,decoders=[1]}"
TINY_DENSESR = {"kind": "densesr", "width": 4, "window": 4}


def tiny_config(refiner=None, **network):
    model = tomllib.loads(TINY_RECIPE)["model"]
    network = network if "kind" in network else model["network"] | network
    return ModelConfig.parse(model | {"network": network, "refiner": refiner}, "test")


def stir(model, amount=0.1):
    """Move every weight, so that no part hides behind one that starts at zero."""
    with torch.no_grad():
        for weight in model.parameters():
            weight += amount * torch.randn_like(weight)
    return model


def photo(seed=0, size=(48, 32)):
    """Smooth colours with some fine texture, in 8 bits."""
    rng = np.random.default_rng(seed)
    smooth = cv2.resize(rng.uniform(40, 215, (4, 4, 3)), size, interpolation=cv2.INTER_LINEAR)
    return (smooth + rng.uniform(-20, 20, (size[1], size[0], 1))).round().astype(np.uint8)


def tinted(image, tint=(1.0, 0.7, 0.45)):
    return convert(to_float(image) * np.float32(tint), np.uint8)


def write_photos(folder, names, size=(48, 32), change=lambda image: image):
    for seed, name in enumerate(names):
        write_image(Path(folder, name), change(photo(seed, size)))
    return Path(folder)


def write_pairs(folder, scenes, each=1, size=(48, 32), first=0):
    for scene in range(first, first + scenes):
        gt = photo(scene, size)
        for shot in range(each):
            write_image(Path(folder, "gt", f"{scene}_{shot}.png"), gt)
            lit = tinted(gt, (1.0, 0.7 - 0.05 * shot, 0.45))
            write_image(Path(folder, "input", f"{scene}_{shot}.png"), lit)
    return Path(folder)


def start(line, **variables):
    """A command in a process of its own."""
    return subprocess.Popen(
        [*COMMAND, *line.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {name: str(value) for name, value in variables.items()},
    )


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.communicate()[1]
        time.sleep(0.01)
