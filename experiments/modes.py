"""Guided against tiled mode with the bundled model: the comparison behind `auto`.

    python experiments/modes.py LARGE_PHOTOS

Each photo is put under synthetic light at several sizes, and scored against the original.
"""

import sys
from pathlib import Path

import numpy as np
from scoring import print_table, scores

import candle_cli
from candle_cli.colour import to_linear
from candle_cli.images import find_images, read_image, resize, shrink
from candle_cli.lighting.scenes import photograph, scene_from
from candle_cli.metrics.fidelity import psnr
from candle_cli.synthesis.pairs import LIGHTS

LIGHTINGS = {192: 8, 384: 8, 1024: 4, 6000: 1}
"""For each long side, how many lightings of each photo."""


def lit(photo, seed):
    rng = np.random.default_rng(seed)
    return photograph(scene_from(to_linear(photo), [], rng), LIGHTS["coloured"], rng)


def compare_modes(photos):
    modes = [candle_cli.load(mode=mode) for mode in ("guided", "tiled")]
    rows = []
    for side, count in LIGHTINGS.items():
        truths = [shrink(photo, side) for photo in photos for _ in range(count)]
        pairs = [(lit(truth, seed), truth) for seed, truth in enumerate(truths)]
        found = (scores(restore, pairs) for restore in (np.copy, *modes))
        rows.append([side, len(pairs), *("{:.2f}, {:.3f}, {:.1f}°".format(*row) for row in found)])
    print_table(["Long side", "Images", "Unchanged", "Guided", "Tiled"], rows)


def check_agreement(paths, photos):
    rows = []
    for path, photo in zip(paths, photos, strict=True):
        guided = candle_cli.load(mode="guided")(photo)
        small, large = (candle_cli.load(mode="tiled", tile=tile)(photo) for tile in (256, 768))
        between_modes = psnr(*(resize(image, (150, 100)) for image in (guided, large)))
        rows.append([path.name, f"{between_modes:.1f}", f"{psnr(small, large):.1f}"])
    print_table(["Photo", "Modes, on thumbnails (dB)", "Tiles of 256 and 768 (dB)"], rows)


if __name__ == "__main__":
    found = find_images(Path(sys.argv[1]))
    images = [read_image(path) for path in found]
    check_agreement(found, images)
    compare_modes(images)
