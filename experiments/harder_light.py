"""Make validation pairs that have real scenes and real shadows, under harder light.

    python experiments/harder_light.py PAIRS OUTPUT

PAIRS has the folders input/ and gt/, with shadows in white light. OUTPUT gets two data sets. In
`deep`, the shadows are deeper and the light falls off. In `tinted`, two coloured lamps light the
scene, and one of them casts the real shadows.
"""

import sys
from pathlib import Path

import numpy as np

from candle_cli.imaging.arrays import convert, size_of
from candle_cli.imaging.color import brightness, to_linear, to_srgb
from candle_cli.imaging.reading import find_images, read_image
from candle_cli.imaging.writing import write_image
from candle_cli.synthetic.camera import LINEAR_BLACK, expose, gain_where_lit
from candle_cli.synthetic.lamps import draw_colours
from candle_cli.synthetic.relief import blur, coordinates

COPIES = 2


def falloff(size, rng):
    x, y = coordinates(size)
    tilt = rng.normal(0, 0.7, 2).tolist()
    return np.exp(x * tilt[0] + y * tilt[1])[..., None]


def harder_pairs(image, gt, rng):
    """Both images are in linear light, and so are the results."""
    image, size = image * gain_where_lit(image, gt), size_of(gt)
    lit, even = (blur(brightness(each), 1) + LINEAR_BLACK for each in (image, gt))
    deep = image * np.minimum(lit / even, 1)[..., None] ** rng.uniform(0.5, 1.5)
    key, fill = draw_colours(rng.choice(["pale", "coloured"]), 2, rng)
    tinted = deep * key * falloff(size, rng) + gt * fill * falloff(size, rng) * rng.uniform(0.2, 1)
    return {
        "deep": (deep * falloff(size, rng) * rng.uniform(0.55, 1), gt),
        "tinted": (expose(tinted, rng.uniform(0.4, 1)), expose(gt)),
    }


def main(pairs, output):
    for number, path in enumerate(find_images(pairs / "input") * COPIES):
        real = (to_linear(read_image(pairs / side / path.name)) for side in ("input", "gt"))
        for kind, pair in harder_pairs(*real, np.random.default_rng(number)).items():
            for side, light in zip(("input", "gt"), pair, strict=True):
                image = convert(to_srgb(np.float32(light)), np.uint8)
                write_image(output / kind / side / f"{number:03d}.png", image)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
