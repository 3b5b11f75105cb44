"""The picture of docs/photos.md: one photo with each choice of `--strength` and `--keep`.

python experiments/choices.py docs/choices.jpg
"""

import sys
from pathlib import Path

import numpy as np

import candle_cli
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.imaging.writing import write_image
from candle_cli.synthetic.captures import find_captures
from candle_cli.synthetic.folders import PAIRS
from candle_cli.synthetic.synth import LIGHTS, light_capture

SCENE, SEED = 1, 3
CHOICES = {
    "The photo, or --strength 0": {"strength": 0},
    "--strength 0.5": {"strength": 0.5},
    "The default": {},
    "--keep exposure": {"keep": "exposure"},
    "--keep white-balance": {"keep": "white-balance"},
    "--keep shadows": {"keep": "shadows"},
}

if __name__ == "__main__":
    capture = find_captures(PAIRS / "val")[SCENE]
    photo = light_capture(capture, LIGHTS["coloured"], np.random.default_rng(SEED))[0]
    results, titles = [candle_cli.load(**each)(photo) for each in CHOICES.values()], list(CHOICES)
    sheet = contact_sheet([results[:3], results[3:]], captions=[titles[:3], titles[3:]], side=360)
    write_image(Path(sys.argv[1]), sheet, quality=88)
