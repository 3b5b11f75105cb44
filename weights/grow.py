"""Add transformer blocks to a CANDLE checkpoint, without changing its output.

    python weights/grow.py WEIGHTS OUTPUT BLOCKS...

BLOCKS are the new numbers of blocks at the four levels.
"""

import sys
from pathlib import Path

import torch

from candle_cli.checkpoints.checkpoint import Checkpoint


def main(source: str, output: str, *blocks: str) -> None:
    start = Checkpoint.read(Path(source))
    network = start.config.network.model_copy(update={"blocks": tuple(map(int, blocks))})
    config = start.config.model_copy(update={"network": network})
    torch.manual_seed(0)
    fresh = config.build(config.meta_encoder()).state_dict()
    # A block whose two output projections are zero passes its input on.
    fresh = {key: 0 * value if ".close." in key else value for key, value in fresh.items()}
    Checkpoint(config, fresh | start.weights, start.training).write(Path(output))


if __name__ == "__main__":
    main(*sys.argv[1:])
