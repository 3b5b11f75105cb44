"""The pictures of the README and the model card: photos before and after the default model.

    python experiments/picture.py docs

The photos are scikit-image's. Three in the README are under our synthetic lamps, and the others
have their own, real light.
"""

import sys
from pathlib import Path

import numpy as np
import skimage.data

import candle_cli
from candle_cli.imaging.arrays import resize
from candle_cli.imaging.writing import encode
from candle_cli.synthetic.captures import find_captures
from candle_cli.synthetic.folders import PAIRS
from candle_cli.synthetic.synth import LIGHTS, light_capture

SEEDS = {"astronaut": 5, "chelsea": 2, "coffee": 7}
REAL = ("text", "coins", "rocket", "coffee")
SIZE = (400, 300)


def real_photo(name):
    """The photo's left part, in the shape of a cell."""
    photo = np.atleast_3d(getattr(skimage.data, name)())
    part = photo[:, : len(photo) * 4 // 3]
    return resize(part.repeat(3 // part.shape[2], 2), SIZE)


def save(path, before, restore):
    picture = np.vstack([np.hstack(before), np.hstack(list(map(restore, before)))])
    path.write_bytes(encode(picture, ".jpg", quality=92))


if __name__ == "__main__":
    folder, restore = Path(sys.argv[1]), candle_cli.load()
    captures = {capture.gt.stem: capture for capture in find_captures(PAIRS / "test")}
    relit = [
        light_capture(captures[name], LIGHTS["coloured"], np.random.default_rng(seed))[0]
        for name, seed in SEEDS.items()
    ]
    save(folder / "before-after.jpg", [*relit, real_photo("page")], restore)
    save(folder / "real-light.jpg", list(map(real_photo, REAL)), restore)
