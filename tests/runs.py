"""What the tests of training share."""

import csv
import signal
from pathlib import Path

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.tensors import CPU
from candle_cli.training.distributed import ProcessGroup
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.samples import Crops
from candle_cli.training.trainer import Trainer
from tests.support import SET_REFINER

TRAIN = "train data --recipe tiny.toml --device cpu"
REFINE = f"--set {SET_REFINER} --set stages.second.trains=refiner"


def last(run):
    return Checkpoint.read(Path(run, "last.safetensors"))


def column(run, name):
    with open(f"{run}/metrics.csv", encoding="utf-8-sig") as file:
        return [row[name] for row in csv.DictReader(file) if row[name]]


def tiny_trainer(*overrides):
    """A trainer for `tiny.toml`, at the start of its second stage."""
    recipe = load_recipe("tiny.toml", overrides)
    encoder = recipe.model.load_encoder()
    trainer = Trainer(recipe, recipe.model.build(encoder), encoder, ProcessGroup(CPU))
    trainer.start_stage(recipe.stages[1], checkpoint_activations=False)
    return trainer


def stop_after(monkeypatch, steps):
    """Press Ctrl-C while the batch of this step is loading."""
    micro_batches, requests = Crops.micro_batches, []

    def load(self, request):
        requests.append(request)
        if len(requests) == steps:
            signal.raise_signal(signal.SIGINT)
        return micro_batches(self, request)

    monkeypatch.setattr(Crops, "micro_batches", load)
