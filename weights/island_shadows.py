"""Make pairs in which a hard shadow lies on a material, with light all around it.

    python weights/island_shadows.py OUTPUT MATERIALS

A model takes such a shadow for a dark object, unless it has seen many of them. Only the texture,
which goes on across the shadow's edge, tells the two apart.
"""

import sys
from pathlib import Path

import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, convert, resize, size_of
from candle_cli.imaging.color import to_linear, to_srgb
from candle_cli.imaging.reading import find_images, read_image
from candle_cli.imaging.writing import write_image
from candle_cli.storage.files import write_bytes
from candle_cli.synthetic.occluders import MASK_SIDE, draw_island
from candle_cli.synthetic.relief import blur, log_uniform


def shadowed(gt: Image, rng: Generator) -> Image:
    """`gt` with one shadow. The light in the shadow is often bluish, like skylight."""
    mask = np.zeros((MASK_SIDE, MASK_SIDE), np.uint8)
    draw_island(mask, rng)
    shadow = blur(mask / np.float32(255), log_uniform(rng, 0.3, 2))
    shadow = resize(shadow, size_of(gt))[..., None]
    fill = log_uniform(rng, 0.08, 0.45) * np.exp(rng.uniform(-0.05, 0.4) * np.array([-1, 0, 1]))
    return convert(to_srgb(to_linear(gt) * np.float32(1 - shadow * (1 - fill))), np.uint8)


def main(output: Path, materials: Path) -> None:
    for number, path in enumerate(find_images(materials)):
        image = shadowed(read_image(path), np.random.default_rng(number))
        write_image(output / "input" / f"island{number:05d}.png", image)
        # Training recognises an exact copy, so neither set trains on what the other holds out.
        write_bytes(output / "gt" / f"island{number:05d}{path.suffix}", path.read_bytes())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
