"""Figures by which synthetic light can be compared with the challenge's.

python experiments/light.py PAIRS...
"""

import sys
from pathlib import Path

import numpy as np

from candle_cli.data.dataset import find_data_set
from candle_cli.imaging.arrays import to_float
from candle_cli.imaging.reading import read_image

FIGURES = ("emptied", "input", "ground truth", "gain at 5%", "gain at 95%", "top")


def describe(image, gt):
    image, gt = to_float(image), to_float(gt)
    is_lit = image.max(2) > 40 / 255
    emptied = (is_lit & (image.min(2) < 8.5 / 255)).sum() / max(1, is_lit.sum())
    gain = (gt.mean(2) + 0.04) / (image.mean(2) + 0.04)
    return (
        emptied,
        image.mean(),
        gt.mean(),
        *np.percentile(gain, [5, 95]),
        np.percentile(gt, 98),
    )


def main(*folders):
    for folder in folders:
        pairs = find_data_set(folder).splits["train"]
        means = np.mean([describe(read_image(p.input), read_image(p.gt)) for p in pairs], 0)
        print(folder.name, *(f"{n} {v:.2f}" for n, v in zip(FIGURES, means, strict=True)), sep=", ")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
