"""Short training runs on the miniature, which the experiments compare."""

import os
from pathlib import Path

import candle_cli
from candle_cli.training.state import read_saved_run

RECIPE = Path(__file__).parent / "small.toml"
SEEDS = (1, 2, 3)
PRECISION = os.environ.get("PRECISION", "auto")
"""bf16 is faster on a CPU that has it."""


def trained(data, folder, seed, *settings, recipe=RECIPE):
    """The validations of a run, which is trained unless it is already done."""
    overrides = [f"seed={seed}", f"precision={PRECISION}", *settings]
    candle_cli.train(data, folder, recipe, overrides=overrides, device="cpu", resume=True)
    return read_saved_run(folder).state.validations
