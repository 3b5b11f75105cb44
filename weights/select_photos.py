"""Choose the well-lit photos of some folders, and save small, white-balanced copies of them.

    python weights/select_photos.py OUTPUT FOLDER...

Training takes each photo as a ground truth, so a dark or tinted one would teach the model to leave
bad light alone. The copies of FOLDER go to OUTPUT/photos/FOLDER. Objects on a white background go
to OUTPUT/cutouts instead, for `candle render`.
"""

import sys
from pathlib import Path

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, shrink
from candle_cli.imaging.color import brightness, mean_saturation, to_linear, to_srgb
from candle_cli.imaging.reading import find_images, read_image
from candle_cli.imaging.writing import encode
from candle_cli.storage.files import write_bytes
from candle_cli.synthetic.camera import white_level
from candle_cli.synthetic.render.cutouts import silhouette

LONG_SIDE, MIN_SIDE = 384, 160
MIN_WHITE_LEVEL, MIN_MEDIAN = 0.4, 0.07
MAX_CAST = 0.35
"""The saturation of a photo's whitest pixels, in linear light, above which it counts as tinted."""


def balanced(photo: Image) -> Image | None:
    """The photo without its mild colour cast, or None if it is dark, tinted or monochrome."""
    light = to_linear(photo)
    if white_level(light) < MIN_WHITE_LEVEL or np.median(brightness(light)) < MIN_MEDIAN:
        return None
    pixels = light[::3, ::3].reshape(-1, 3)
    pixels = pixels[pixels.max(1) < 0.97]
    if len(pixels) < 100 or np.ptp(pixels, axis=1).mean() < 0.005:
        return None
    whitest = pixels[pixels.min(1) >= np.quantile(pixels.min(1), 0.96)]
    if mean_saturation(whitest) > MAX_CAST:
        return None
    # Remove only most of the cast, because cream and pale wood are real colours too.
    return convert(to_srgb(light / (whitest.mean(0) / whitest.mean()) ** 0.7), np.uint8)


def main(output: Path, *folders: Path) -> None:
    for folder in folders:
        counts = {"photos": 0, "cutouts": 0}
        paths = find_images(folder)
        for number, path in enumerate(paths):
            try:
                photo = shrink(read_image(path), LONG_SIDE)
            except CandleError as error:
                print(error)
                continue
            kind = "photos" if silhouette(photo) is None else "cutouts"
            kept = balanced(photo) if kind == "photos" else photo
            if kept is not None and min(kept.shape[:2]) >= MIN_SIDE:
                # JPEG would blur a cut-out's outline into its background.
                suffix = ".jpg" if kind == "photos" else ".png"
                copy = output / kind / folder.name / f"{folder.name}{number:05d}{suffix}"
                write_bytes(copy, encode(kept, suffix, quality=95))
                counts[kind] += 1
        print(f"{folder.name}: {counts} of {len(paths)}", flush=True)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
