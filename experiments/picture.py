"""The README's picture: scikit-image's samples under synthetic light, and the bundled model's work.

python experiments/picture.py docs/before-after.jpg
"""

import sys
from pathlib import Path

import numpy as np
from scoring import lit
from skimage import data

import candle_cli
from candle_cli.imaging.images import resize, scaled_size, size_of, write_image

HEIGHT = 280
SEEDS = {"astronaut": 2, "coffee": 1, "chelsea": 5}
"""Each photo's lighting, chosen by eye from the first eight."""


def sample(name):
    photo = getattr(data, name)()
    return resize(photo, scaled_size(size_of(photo), HEIGHT / len(photo)))


if __name__ == "__main__":
    before = [lit(sample(name), seed) for name, seed in SEEDS.items()]
    after = list(map(candle_cli.load(), before))
    write_image(Path(sys.argv[1]), np.vstack([np.hstack(before), np.hstack(after)]))
