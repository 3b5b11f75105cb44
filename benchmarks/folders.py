"""CPU time of whole commands on 750 and on 7,500 small files, with start-up shown by 10."""

import os
from pathlib import Path

import numpy as np
from harness import parser, report, run_candle, scratch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.writing import write_image
from candle_cli.models.config import ModelConfig
from candle_cli.storage.records import TrainingRecord

COUNTS = (10, 750, 7500)
NETWORK = {"kind": "nafnet", "width": 4, "encoders": [1], "middle": 1, "decoders": [1]}
COMMANDS = {
    "infer": "infer in -o out --weights tiny.safetensors --device cpu",
    "infer again": "infer in -o out --weights tiny.safetensors --device cpu",
    "ensemble": "ensemble out out -o blend",
    "score": "score blend in --metrics psnr",
    "package-submission": "package-submission blend --inputs in",
}


def cpu_seconds(line):
    before = os.times()
    run_candle(line)
    after = os.times()
    return sum(after[2:4]) - sum(before[2:4])


def measure(count):
    config = ModelConfig.parse({"network": NETWORK}, "benchmark")
    weights = config.build(None).state_dict()
    Checkpoint(config, weights, TrainingRecord(extra_data=False)).write(Path("tiny.safetensors"))
    rng = np.random.default_rng(0)
    for number in range(count):
        write_image(Path(f"in/{number:05d}.png"), rng.integers(0, 256, (16, 16, 3), np.uint8))
    return {name: cpu_seconds(line) for name, line in COMMANDS.items()}


if __name__ == "__main__":
    chosen = parser(__doc__).parse_args()
    figures = {name: {} for name in COMMANDS}
    for count in COUNTS:
        with scratch():
            for name, seconds in measure(count).items():
                figures[name][str(count)] = seconds
    for seconds in figures.values():
        seconds["ratio"] = seconds["7500"] / seconds["750"]
    report(figures, chosen.json)
