"""Guided against tiled mode with the bundled model: the comparison behind `auto`.

    python experiments/modes.py LARGE_PHOTOS

Each photo is put under synthetic light at several sizes, and scored against the original.
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
from scoring import lit, print_table, scores

import candle_cli
from candle_cli.imaging.arrays import resize, shrink
from candle_cli.imaging.io import find_images, read_image
from candle_cli.metrics.fidelity import psnr

LIGHTINGS = {192: 8, 384: 8, 1024: 4, 6000: 1}
"""For each long side, how many lightings of each photo."""


def compare_modes(photos):
    modes = [candle_cli.load(mode=mode) for mode in ("guided", "tiled")]
    rows = []
    for (path, photo), (side, count) in product(photos.items(), LIGHTINGS.items()):
        gt = shrink(photo, side)
        pairs = [(lit(gt, seed), gt) for seed in range(count)]
        found = (scores(restore, pairs) for restore in (np.copy, *modes))
        cells = ("{:.2f}, {:.3f}, {:.1f}°".format(*row) for row in found)
        rows.append([path.stem, side, count, *cells])
    print_table(["Photo", "Long side", "Lightings", "Unchanged", "Guided", "Tiled"], rows)


def check_agreement(photos):
    rows = []
    for path, photo in photos.items():
        guided = candle_cli.load(mode="guided")(photo)
        small, large = (candle_cli.load(mode="tiled", tile=tile)(photo) for tile in (256, 768))
        between_modes = psnr(*(resize(image, (150, 100)) for image in (guided, large)))
        rows.append([path.stem, f"{between_modes:.1f}", f"{psnr(small, large):.1f}"])
    print_table(["Photo", "Modes, on thumbnails (dB)", "Tiles of 256 and 768 (dB)"], rows)


if __name__ == "__main__":
    images = {path: read_image(path) for path in find_images(Path(sys.argv[1]))}
    check_agreement(images)
    compare_modes(images)
