"""`candle figure` with six methods on three images, made from the large photos in PHOTOS."""

from itertools import cycle
from pathlib import Path

import numpy as np
from harness import parser, report, run_candle, scratch

from candle_cli.imaging.reading import find_images, read_image
from candle_cli.imaging.writing import write_image

METHODS = [f"method{number}" for number in range(1, 7)]


def write_versions(name, gt):
    """Each method is darker by another amount. JPEG keeps the folder small."""
    write_image(Path("gt", name), gt)
    for darker, folder in enumerate([*reversed(METHODS), "input"], 1):
        levels = (np.arange(256) * (1 - darker / 12)).astype(np.uint8)
        write_image(Path(folder, name), levels[gt])


if __name__ == "__main__":
    chosen = parser(__doc__, "photos").parse_args()
    with scratch():
        for number, photo in zip(range(3), cycle(find_images(chosen.photos))):
            image = read_image(photo)
            write_versions(f"{number}.jpg", image)
        cost = run_candle("figure --inputs input --gt gt -o figure.pdf", *METHODS)
        figures = {"megapixels": image.size / 3e6, "gigabytes": cost.gigabytes}
        report(figures | {"pdf_megabytes": Path("figure.pdf").stat().st_size / 1e6}, chosen.json)
