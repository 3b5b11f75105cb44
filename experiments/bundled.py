"""The bundled models' scores, and Table 6 of the paper at their scale.

    python experiments/bundled.py PHOTOS REAL_PAIRS...

The blend is fitted on relit held-out photos, and scored on others and on the real pairs.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scoring import print_table, read_pairs, relit_pairs, scores, split_photos

import candle_cli
from candle_cli.ensemble.blend import blend_images
from candle_cli.ensemble.members import ModelOptions
from candle_cli.ensemble.run import ensemble
from candle_cli.imaging.images import write_image
from candle_cli.metrics.fidelity import colour_error

MEMBERS = ("densesr-small", "candle-small")
COUNT, SIDE = 96, 256


def fitted_weights(pairs):
    with tempfile.TemporaryDirectory() as name:
        inputs, truths, output = (Path(name, folder) for folder in ("input", "gt", "out"))
        for number, (image, truth) in enumerate(pairs):
            write_image(inputs / f"{number}.png", image)
            write_image(truths / f"{number}.png", truth)
        return ensemble(MEMBERS, output, truth=truths, options=ModelOptions(inputs)).blend.matrix


def main(photos, *real_pairs):
    held_out = split_photos(photos)[1]
    fitted = fitted_weights(relit_pairs(held_out[::2], COUNT, SIDE))
    print(f"Fitted weights, from the low band to the finest:\n{fitted.round(2)}\n")
    sets = {"synthetic": relit_pairs(held_out[1::2], COUNT, SIDE)}
    sets |= {folder.name: read_pairs(folder) for folder in real_pairs}
    models = [candle_cli.load(name) for name in MEMBERS]
    blends = dict(zip(MEMBERS, np.eye(2)[..., None], strict=True))
    blends |= {"equal blend": np.full((2, 1), 0.5), "fitted blend": fitted}

    columns = []
    for pairs in sets.values():
        outputs = [
            ([model.run(image, np.uint16)[0] for model in models], truth) for image, truth in pairs
        ]
        found = [
            scores(lambda images, w=w: blend_images(images, w), outputs) for w in blends.values()
        ]
        columns.append(
            ["{:.2f}, {:.3f}, {:.2f}°".format(*row) for row in (scores(np.copy, pairs), *found)]
        )
    print_table(["", *sets], zip(["unchanged", *blends], *columns, strict=True))

    for folder in real_pairs:
        truths = {truth.tobytes(): truth for _, truth in sets[folder.name]}.values()
        errors = [colour_error(models[1](truth), truth) for truth in truths]
        print(f"{folder.name} truths: {np.round(errors, 1)}, median {np.median(errors):.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
