"""The README's picture: photos that scikit-image ships, before and after the default model.

    python experiments/picture.py docs/before-after.jpg

The first three are the demo's photos under our synthetic lamps. The last has its own, real light.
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
SIZE = (400, 300)

if __name__ == "__main__":
    captures = {capture.gt.stem: capture for capture in find_captures(PAIRS / "test")}
    before = [
        light_capture(captures[name], LIGHTS["coloured"], np.random.default_rng(seed))[0]
        for name, seed in SEEDS.items()
    ]
    page = skimage.data.page()[:, :255, None].repeat(3, 2)
    before.append(resize(page, SIZE))
    after = list(map(candle_cli.load(), before))
    picture = np.vstack([np.hstack(before), np.hstack(after)])
    Path(sys.argv[1]).write_bytes(encode(picture, ".jpg", quality=92))
