"""How much does a model's result depend on whether a photo's tokens look like a render's?

    python experiments/render_tokens.py WEIGHTS RENDERS PHOTOS PAIRS...

RENDERS is a folder from `candle render`, and PHOTOS is a folder of photos. This measures the
difference between their mean tokens under white lamps, and adds multiples of it to the tokens of
PAIRS, which have the folders input/ and gt/. A model that treats renders and photos alike gets
nearly the same score with each multiple.
"""

import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from bundled import read_pairs

import candle_cli
from candle_cli.metrics.fidelity import psnr
from candle_cli.models.model import Model
from candle_cli.synthetic.captures import find_captures
from candle_cli.synthetic.lamps import SATURATIONS, LightMix
from candle_cli.training.relit import RelitSource

SAMPLES = 50
WHITE_LAMPS = LightMix(**dict.fromkeys(["even", *SATURATIONS], 0) | {"white": 1, "sunlit": 1})
FORWARD = Model.forward


def mean_tokens(restore, folder):
    """The mean token of each layer, over relit samples of the folder."""
    source, means = RelitSource(find_captures(folder), (160, 160), WHITE_LAMPS), []

    def record(model, image, priors):
        means.append(torch.stack(priors.semantic).mean((1, 3, 4), keepdim=True))
        return image

    with patch.object(Model, "forward", record):
        for index in range(SAMPLES):
            restore(source.whole(index).input)
    return torch.stack(means).mean(0)


def psnr_with_offset(restore, pairs, offset):
    def forward(model, image, priors):
        moved = F.normalize(torch.stack(priors.semantic) + offset, dim=2)
        return FORWARD(model, image, replace(priors, semantic=list(moved)))

    with patch.object(Model, "forward", forward):
        return np.mean([psnr(restore(image), gt) for image, gt in pairs])


def main(weights, renders, photos, *folders):
    restore = candle_cli.load(weights, tta="none")
    difference = mean_tokens(restore, Path(renders)) - mean_tokens(restore, Path(photos))
    for folder in map(Path, folders):
        pairs = read_pairs(folder)
        for name, multiple in {"towards photos": -1, "unchanged": 0, "towards renders": 1}.items():
            score = psnr_with_offset(restore, pairs, multiple * difference)
            print(f"{folder.name}, {name}: {score:.2f} dB")


if __name__ == "__main__":
    main(*sys.argv[1:])
