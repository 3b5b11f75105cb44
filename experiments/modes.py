"""Guided against tiled mode with the default model: the comparison behind `auto`.

python experiments/modes.py LARGE_PHOTOS OUTPUT

Each photo is put under synthetic light at several sizes, and scored against the original.
"""

import sys
from pathlib import Path

from runs import candle

from candle_cli.imaging.arrays import shrink
from candle_cli.imaging.reading import find_images, read_image
from candle_cli.imaging.writing import write_image

PAIRS = {192: 16, 384: 16, 1024: 8, 3000: 2}
"""For each long side, the number of pairs."""


def main(photos, output):
    for side, count in PAIRS.items():
        small, pairs = output / f"photos-{side}", output / f"pairs-{side}"
        for path in find_images(photos):
            write_image(small / f"{path.stem}.png", shrink(read_image(path), side))
        candle("synth", small, "-o", pairs, "--count", count, "--material", "photos")
        scoring = ["--data", pairs, "--split", "all", "--metrics", "psnr,ssim,colour"]
        modes = ["--mode", "guided", "--mode", "tiled"]
        candle("evaluate", "candle-small", *scoring, *modes, "--table", output / f"{side}.md")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
