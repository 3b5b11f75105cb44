"""The model card's scores.

    python experiments/bundled.py WEIGHTS PAIRS... [--tta none]

Each of PAIRS has the folders input/ and gt/. WEIGHTS is a checkpoint or a bundled model's name.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

import candle_cli
from candle_cli.imaging.reading import find_images, read_image
from candle_cli.metrics.fidelity import MAX_PSNR, colour_error, psnr
from candle_cli.metrics.protocols import NTIRE

CELL, MAX_SHIFT = 32, 5


def read_pairs(folder):
    paths = find_images(folder / "input")
    return [(read_image(path), read_image(folder / "gt" / path.name)) for path in paths]


def psnr_with_gt_mean(result, gt):
    return psnr(*replace(NTIRE, gt_mean=True).prepare_pair(result, gt))


def flicker(restore, image):
    """How much the mean of a cell varies, in levels of 255, as the frame moves diagonally."""
    height, width = (side - MAX_SHIFT for side in image.shape[:2])
    rows, columns = ((side - MAX_SHIFT) // CELL for side in (height, width))
    means = []
    for shift in range(MAX_SHIFT + 1):
        result = restore(image[shift : shift + height, shift : shift + width])
        common = result[MAX_SHIFT - shift :, MAX_SHIFT - shift :][: rows * CELL, : columns * CELL]
        means.append(common.reshape(rows, CELL, columns, CELL, 3).mean((1, 3)))
    return np.ptp(means, axis=0).mean()


def scores(restore, image, gt):
    result, clean = restore(image), restore(gt)
    return {
        "PSNR": psnr(result, gt),
        "PSNR with --gt-mean": psnr_with_gt_mean(result, gt),
        "colour error": colour_error(result, gt),
        "fraction made worse": psnr_with_gt_mean(result, gt) < psnr_with_gt_mean(image, gt),
        "PSNR of the ground truth as input": min(psnr(clean, gt), MAX_PSNR),
        "its colour error": colour_error(clean, gt),
    }


def main(weights, folders, tta):
    restore = candle_cli.load(weights, tta=tta)
    for folder in folders:
        pairs = read_pairs(folder)
        rows = [scores(restore, *pair) for pair in pairs]
        means = {name: np.mean([row[name] for row in rows]) for name in rows[0]}
        means["flicker"] = np.mean([flicker(restore, image) for image, _ in pairs[::3]])
        print(f"{folder.name}:", ", ".join(f"{name} {mean:.2f}" for name, mean in means.items()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("weights")
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--tta", default="auto")
    main(**vars(parser.parse_args()))
