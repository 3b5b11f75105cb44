"""The README's picture: scikit-image's samples under synthetic light, and the bundled model's work.

python experiments/picture.py docs/before-after.jpg
"""

import sys
from pathlib import Path

import numpy as np
from skimage import data

import candle_cli
from candle_cli.colour import to_linear
from candle_cli.images import resize, scaled_size, size_of, write_image
from candle_cli.lighting.scenes import photograph, scene_from
from candle_cli.synthesis.pairs import LIGHTS

HEIGHT = 280
SEEDS = {"astronaut": 2, "coffee": 1, "chelsea": 5}
"""Each photo's lighting, chosen by eye from the first eight."""


def lit(photo, seed):
    rng = np.random.default_rng(seed)
    photo = resize(photo, scaled_size(size_of(photo), HEIGHT / len(photo)))
    return photograph(scene_from(to_linear(photo), [], rng), LIGHTS["coloured"], rng)


if __name__ == "__main__":
    before = [lit(getattr(data, name)(), seed) for name, seed in SEEDS.items()]
    after = list(map(candle_cli.load(), before))
    write_image(Path(sys.argv[1]), np.vstack([np.hstack(before), np.hstack(after)]))
