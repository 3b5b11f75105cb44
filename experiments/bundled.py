"""The bundled models' scores, and Table 6 of the paper at their scale.

    python experiments/bundled.py MINIATURE REAL_PAIRS...

The models were trained on none of the miniature's scenes. The blend is fitted on the colour track's
validation split, and each track is scored on one lighting of every other scene.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from scoring import cell, miniature_pairs, print_table, read_pairs, scores

import candle_cli
from candle_cli.ensemble.blend import blend_images
from candle_cli.ensemble.ensemble import blend_members
from candle_cli.imaging.arrays import convert, size_of
from candle_cli.metrics.fidelity import colour_error

MEMBERS = ("densesr-small", "candle-small")


def fitted_blend(split):
    with tempfile.TemporaryDirectory() as output:
        return blend_members(MEMBERS, Path(output), gt=split / "gt", inputs=split / "input").blend


def main(miniature, *real_pairs):
    fitted = fitted_blend(miniature / "color/val")
    print(f"Fitted weights, from the low band to the finest:\n{fitted.matrix.round(2)}\n")
    sets = {track: miniature_pairs(miniature / track) for track in ("color", "white")}
    sets |= {folder.name: read_pairs(folder) for folder in real_pairs}
    models = [candle_cli.load(name) for name in MEMBERS]
    rows = {
        MEMBERS[0]: lambda outputs: convert(outputs[0], np.uint8),
        MEMBERS[1]: lambda outputs: convert(outputs[1], np.uint8),
        "equal blend": lambda outputs: blend_images(outputs, np.full((2, 1), 0.5)),
        "fitted blend": lambda outputs: blend_images(
            outputs, fitted.matrix_at(size_of(outputs[0]))
        ),
    }

    columns = []
    for pairs in sets.values():
        outputs = [
            ([model(convert(image, np.uint16)) for model in models], gt) for image, gt in pairs
        ]
        found = (scores(combine, outputs) for combine in rows.values())
        columns.append([cell(row) for row in (scores(np.copy, pairs), *found)])
    print_table(["", *sets], zip(["unchanged", *rows], *columns, strict=True))

    for folder in real_pairs:
        gts = {gt.tobytes(): gt for _, gt in sets[folder.name]}.values()
        errors = [colour_error(models[1](gt), gt) for gt in gts]
        print(f"{folder.name} truths: {np.round(errors, 1)}, median {np.median(errors):.2f}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
