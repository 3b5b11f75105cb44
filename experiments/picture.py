"""The README's picture: the demo's test scenes under new lamps, and the bundled model's results.

    python experiments/picture.py docs/before-after.jpg

Nothing is picked: each scene gets its first lighting. The last is under white lamps.
"""

import sys
from pathlib import Path

import numpy as np

import candle_cli
from candle_cli.imaging.io import write_image
from candle_cli.synthetic.captures import find_captures
from candle_cli.synthetic.folders import PAIRS
from candle_cli.synthetic.synth import LIGHTS, light_capture

LAMPS = ("coloured", "coloured", "coloured", "white")

if __name__ == "__main__":
    captures = find_captures(PAIRS / "test") + find_captures(PAIRS / "val")
    before = [
        light_capture(capture, LIGHTS[light], np.random.default_rng(number))[0]
        for number, (capture, light) in enumerate(zip(captures, LAMPS, strict=False))
    ]
    after = list(map(candle_cli.load(), before))
    write_image(Path(sys.argv[1]), np.vstack([np.hstack(before), np.hstack(after)]))
