"""The bundled model at a larger working size and with a finer token grid, without more training.

python experiments/working_size.py MINIATURE
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from scoring import cell, miniature_pairs, print_table, scores

import candle_cli
from candle_cli.checkpoints.checkpoint import open_checkpoint

TRIALS = ((96, 7), (96, 10), (128, 7), (128, 10), (160, 12))
"""The side of the working size, and of the token grid."""


def main(miniature):
    tracks = {track: miniature_pairs(miniature / track) for track in ("color", "white")}
    checkpoint, rows = open_checkpoint("candle-small"), []
    for side, grid in TRIALS:
        encoder = checkpoint.config.encoder.model_copy(update={"grid": grid})
        config = checkpoint.config.model_copy(update={"encoder": encoder})
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "trial.safetensors")
            replace(checkpoint, config=config).write(path)
            model = candle_cli.load(path, working_size=(side, side))
        rows.append([side, grid, *(cell(scores(model, pairs)) for pairs in tracks.values())])
    print_table(["Working size", "Grid", *tracks], rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
