"""Figures by which synthetic light can be compared with the challenge's.

python experiments/light.py PAIRS...
"""

import sys
from pathlib import Path

import numpy as np
from scoring import print_table, read_pairs

from candle_cli.imaging.arrays import to_float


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
    rows = []
    for folder in folders:
        means = np.mean([describe(*pair) for pair in read_pairs(folder)], 0)
        rows.append([folder.name, *(f"{value:.2f}" for value in means)])
    print_table(["Pairs", "Emptied", "Input", "Truth", "Gain, 5%", "Gain, 95%", "Top"], rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
