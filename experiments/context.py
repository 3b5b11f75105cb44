"""Training on the tokens of the whole image, against those of a crop of a quarter of its width.

    python experiments/context.py MINIATURE RUNS

Validation encodes whole images in both cases, as inference does.
"""

import sys
from pathlib import Path

from scoring import print_table, spread
from training_runs import SEEDS, trained

SETTINGS = ("stages.0.crop=24", "validate_every=1000")


def main(miniature, runs):
    rows = []
    for context in ("crop", "whole"):
        settings = (*SETTINGS, f"data.context={context}")
        found = [
            trained(miniature / "color", runs / f"{context}-{seed}", seed, *settings)[-1]
            for seed in SEEDS
        ]
        rows.append([context, *(spread([row[key] for row in found]) for key in ("psnr", "colour"))])
    print_table(["The encoder sees", "PSNR", "Colour°"], rows)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
