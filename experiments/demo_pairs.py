"""The white-lit scenes that `candle demo` starts from.

    python experiments/demo_pairs.py OBJECTS candle_cli/synthetic/demo_pairs

They are rendered table-tops, and three of scikit-image's photos among the test scenes. Like a real
data set, they have a look that finetuning can learn: the table-tops' ground truths are brighter
than those that the bundled models were trained on.
"""

import sys
from itertools import count, islice
from pathlib import Path

import numpy as np
import skimage.data

from candle_cli.data.manifest import SYNTHETIC_MARKER, Marker
from candle_cli.imaging.arrays import convert, resize
from candle_cli.imaging.color import to_linear, to_srgb
from candle_cli.imaging.writing import encode
from candle_cli.storage.files import write_bytes
from candle_cli.synthetic import camera
from candle_cli.synthetic.lamps import draw_beam
from candle_cli.synthetic.painting import paint
from candle_cli.synthetic.relief import coordinates
from candle_cli.synthetic.render.renderer import Renderer

SEED, SIDE, SAMPLES, SIZE = 7, 600, 2, (400, 300)
LAMPS = (0, 2, 3)
GT_LEVEL = 0.92
PHOTOS = ("astronaut", "chelsea", "coffee")
SCENES = {"test": 3, "val": 3, "train": 8}


def table_tops(objects):
    """The scenes, in order, that show six scans or more and some of the table."""
    renderer = Renderer(objects)
    for number in count():
        glimpse = renderer.render(32, 1, np.random.default_rng([SEED, number]))
        label = glimpse.label[4:-4]
        if glimpse.scanned[np.unique(label)].sum() >= 6 and (label == 0).mean() > 0.3:
            rng = np.random.default_rng([SEED, number])
            shading = renderer.render(SIDE, SAMPLES, rng)
            shading = shading.cropped(slice(SIDE // 8, -SIDE // 8), slice(None))
            yield paint(shading, shading.prints, (SIDE, SIDE * 3 // 4), rng, natural=True), rng


def save(path, light, level):
    picture = convert(to_srgb(camera.expose(resize(light, SIZE), level)), np.uint8)
    write_bytes(path, encode(picture, ".jpg", quality=88))


def save_photos(folder):
    """Each photo is its own ground truth. Its three lamps shine from the left, right and top."""
    for number, name in enumerate(PHOTOS):
        photo, rng = getattr(skimage.data, name)(), np.random.default_rng([SEED, number])
        height = min(photo.shape[0], photo.shape[1] * 3 // 4)
        left = (photo.shape[1] - height * 4 // 3) // 2
        gt = resize(to_linear(photo[:height, left : left + height * 4 // 3]), SIZE)
        save(folder / f"gt/{name}.jpg", gt, camera.GT_LEVEL)
        x, y = coordinates(SIZE)
        for lamp, beam in zip(LAMPS, (-3.5 * x, 3.5 * x, -3 * y), strict=True):
            shot = gt * (np.exp(beam) * draw_beam(SIZE, rng) + 0.05)[..., None]
            save(folder / f"input/{name}_{lamp}.jpg", shot, 0.7)


def main(objects, output):
    save_photos(output / "test")
    scenes = enumerate(table_tops(objects))
    for split, scene_count in SCENES.items():
        for number, (scene, rng) in islice(scenes, scene_count):
            save(output / split / f"gt/{number:02d}.jpg", scene.gt, GT_LEVEL)
            for lamp in LAMPS:
                shot = scene.under_lamps([lamp], np.ones((1, 3), np.float32), 0, rng)
                save(output / split / f"input/{number:02d}_{lamp}.jpg", shot, 0.7)
        mark = Marker(command="render", settings={"seed": SEED, "side": SIDE, "samples": SAMPLES})
        mark.write(output / split / SYNTHETIC_MARKER)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
