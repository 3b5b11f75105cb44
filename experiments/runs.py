"""What the training experiments share: short runs, their results as files, and tables of those.

DATA is a data set that `candle prepare` has resized to the recipe's working size. A run that is
already done is not repeated, so an interrupted script can be started again.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.cli.app import run as run_command
from candle_cli.data.dataset import find_data_set
from candle_cli.imaging.arrays import convert
from candle_cli.imaging.tensors import to_image
from candle_cli.imaging.writing import write_image
from candle_cli.storage.hashing import text_hash
from candle_cli.training.batches import as_batch
from candle_cli.training.options import RunOptions
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.setup import Job, setup_run
from candle_cli.training.training_data import gather, pair_source

SEEDS = (1, 2, 3)
_tokens = {}


def arguments(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("runs", type=Path, metavar="RUNS")
    parser.add_argument("--recipe", type=Path, default=Path(__file__).with_name("srd.toml"))
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--split", choices=["val", "test"], default="test")
    return parser.parse_args()


def candle(*words):
    if code := run_command(list(map(str, words))):
        raise SystemExit(code)


def copy_files(paths, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for path in paths:
        shutil.copy(path, folder)
    return folder


def remembering(encoder):
    """The encoder, run only once for each image in all the runs of this process."""

    def encode(images, grid):
        found = []
        for image in images:
            key = encoder.config, grid, text_hash(image.cpu().numpy().tobytes())
            if key not in _tokens:
                _tokens[key] = [layer.half() for layer in encoder(image[None], grid)]
            found.append([layer.float() for layer in _tokens[key]])
        return [torch.cat(layer) for layer in zip(*found, strict=True)]

    return encode


def train_and_restore(folder, recipe, load_data, pairs_by_name, init=None):
    """Train in `folder/run`. The results on each list of pairs go in `folder/NAME`."""
    if (folder / "done").exists():
        return
    job = Job(folder / "run", recipe, load_data(), init)
    with setup_run(job, RunOptions(overwrite=True)) as run:
        trainer = run.trainer
        trainer.encoder = trainer.encoder and remembering(trainer.encoder)
        outcome = run.train()
        for name, pairs in pairs_by_name.items():
            source = pair_source(pairs, recipe)
            for index, pair in enumerate(pairs):
                result = trainer.evaluate(as_batch(source.whole(index), trainer.device))
                path = folder / name / f"{pair.input.stem}.png"
                write_image(path, convert(to_image(result), np.uint8))
    print(f"{folder.name}: {outcome.steps} steps done", flush=True)
    (folder / "done").touch()


def trained(given, name, seed, *settings):
    """The folder of one run from random weights, with its results in `val` and `test`."""
    folder = given.runs / f"{name}-{seed}"
    recipe = load_recipe(given.recipe, [f"seed={seed}", *given.set, *settings])
    splits = find_data_set(given.data).splits
    scored = {split: splits[split] for split in ("val", "test")}
    train_and_restore(folder, recipe, lambda: gather([given.data], recipe), scored)
    return folder


def last_weights(folder):
    return Checkpoint.read(folder / "run/last.safetensors")


def scored_pairs(given):
    """A plain copy of the split. Given the prepared one, `evaluate` would use the native files."""
    pairs = find_data_set(given.data).splits[given.split]
    copy_files((pair.input for pair in pairs), given.runs / given.split / "input")
    copy_files((pair.gt for pair in pairs), given.runs / given.split / "gt")
    return given.runs / given.split


def write_table(path, rows, pairs):
    """`rows` has each row's result folders, one for each seed. `pairs` has input/ and gt/."""
    labelled = [f"{name}={folder}" for name, folders in rows.items() for folder in folders]
    scoring = ["--data", pairs, "--split", "all", "--metrics", "psnr,ssim,colour"]
    candle("evaluate", *labelled, *scoring, "--table", path)
