"""What the tests of training share."""

import csv
import signal
from itertools import count
from pathlib import Path

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.training.step import TrainingStep
from tests.support import SET_REFINER

TRAIN = "train data --recipe tiny.toml --device cpu"
REFINE = f"--set {SET_REFINER} --set stages.second.trains=refiner"


def last(run):
    return Checkpoint.read(Path(run, "last.safetensors"))


def column(run, name):
    with open(f"{run}/metrics.csv", encoding="utf-8-sig") as file:
        return [row[name] for row in csv.DictReader(file) if row[name]]


def stop_after(monkeypatch, steps):
    backward, calls = TrainingStep.backward, count(1)

    def signal_during(self, batch):
        if next(calls) == steps:
            signal.raise_signal(signal.SIGINT)
        return backward(self, batch)

    monkeypatch.setattr(TrainingStep, "backward", signal_during)
