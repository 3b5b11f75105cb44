"""What commands say about images that were trained on, and about training on a second data set."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.data.dataset import find_data_set
from candle_cli.data.leakage import note_seen, origins_of
from candle_cli.imaging.files import open_images
from candle_cli.storage.records import TrainingRecord
from tests.data.test_prepare import Notes
from tests.runs import last
from tests.support import tiny_config, write_pairs

SHORT = "--recipe tiny.toml --device cpu --set stages.*.steps=1"


def trained_on(weights, folder, name, **record):
    """Write the checkpoint again, as if it had trained on all of a folder's pairs."""
    origins = tuple(origins_of(find_data_set(Path(folder)).splits["train"]))
    record = TrainingRecord(
        **{"extra_data": False, "data": (folder,), "trained_on": origins} | record
    )
    replace(Checkpoint.read(weights), training=record).write(Path(name))


@pytest.mark.parametrize(
    ("place", "count"), [("data/gt", 4), ("gt.zip", 4), ("ready/train/gt", 4), ("other/gt", 0)]
)
def test_trained_on_images_are_recognised_in_folders_zips_and_prepared_copies(candle, place, count):
    write_pairs("data", 4)
    write_pairs("other", 2, first=4)
    shutil.make_archive("gt", "zip", "data/gt")
    shutil.copytree("data", "set/train")
    shutil.copytree("other", "set/val")
    candle("prepare set -o ready --size 24x16")
    origins = origins_of(find_data_set(Path("data")).splits["train"])
    with open_images(Path(place)) as gts:
        assert note_seen("mine", origins, gts, notes := Notes()) == count
    assert ("mine has trained on the ground truth of 4 of the 4" in notes.text) == bool(count)


@pytest.mark.usefixtures("data")
def test_test_pairs_in_the_training_data_are_counted_and_stay(candle):
    write_pairs("second/train", 3, first=10)
    write_pairs("second/test", 3, first=2)
    ran = candle(f"train second data -o run {SHORT} --dry-run")
    assert "2 of the 3 test pairs of second" in ran.err

    write_pairs("second/train", 1, first=4)
    ran = candle("prepare second -o ready --size 24x16 --json")
    assert "1 of the 3 test pairs" in ran.err
    assert sum(split["pairs"] for split in ran.json["splits"].values()) == 7


@pytest.mark.usefixtures("data")
def test_continuing_on_the_same_data_reports_seen_validation_pairs(candle, weights):
    trained_on(weights, "data", "start.safetensors")
    ran = candle(f"train data -o run {SHORT} --init start.safetensors")
    assert "has trained on the ground truth of 2 of the 2 validation images" in ran.err
    assert last("run").training.extra_data is False


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize(
    ("record", "flags", "extra"),
    [
        ({}, "", None),
        ({"trained_on": ()}, "", None),
        ({}, "--set data.extra=false", False),
        ({"extra_data": None, "imported_from": "a.pth", "data": (), "trained_on": ()}, "", None),
    ],
)
def test_after_pretraining_on_other_data_packaging_asks(candle, weights, record, flags, extra):
    write_pairs("first", 3, first=10)
    trained_on(weights, "first", "start.safetensors", **record)
    candle(f"train data -o run {SHORT} --init start.safetensors {flags}")
    assert last("run").training.extra_data is extra
    if not (record or flags):
        candle("infer data/input -o out --weights run/last.safetensors")
        assert "--extra-data or --no-extra-data" in candle("package-submission out", code=1).err


@pytest.mark.usefixtures("data")
def test_combining_models_reports_seen_images_and_a_second_data_set(candle, weights):
    write_pairs("first", 3, first=10)
    trained_on(weights, "first", "a.safetensors")
    trained_on(weights, "data", "b.safetensors")
    candle("infer data/input -o b --weights b.safetensors")
    ran = candle("ensemble a.safetensors b -o fitted --inputs data/input --fit data/gt")
    assert "b has trained on the ground truth of 8 of the 8" in ran.err
    assert "a.safetensors has trained" not in ran.err

    candle("ensemble a.safetensors b -o out --inputs data/input")
    assert "--extra-data or --no-extra-data" in candle("package-submission out", code=1).err
    for second, extra in (("a", False), ("b", None)):
        ran = candle(f"average a.safetensors {second}.safetensors -o {second}2.safetensors --json")
        assert (ran.json["extra_data"], "unrelated" in ran.err) == (extra, False)

    candle("infer data/input -o b/again --weights b.safetensors")
    assert "second run" in candle("ensemble b b -o twice", code=1).err


def test_the_mean_of_two_seeds_gets_a_warning(candle):
    config = tiny_config()
    for seed in range(2):
        torch.manual_seed(seed)
        weights = config.build(config.load_encoder()).state_dict()
        Checkpoint(config, weights, TrainingRecord()).write(Path(f"{seed}.safetensors"))
    assert "unrelated" in candle("average 0.safetensors 1.safetensors -o mean.safetensors").err


@pytest.mark.usefixtures("data")
def test_a_run_is_overwritten_only_once_the_new_one_has_saved(candle, monkeypatch):
    candle(f"train data -o run {SHORT}")
    before = Path("run/last.safetensors").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr("candle_cli.training.trainer.Trainer.train_step", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            candle(f"train data -o run {SHORT} --overwrite --set seed=1")
    assert Path("run/last.safetensors").read_bytes() == before
    candle(f"train data -o run {SHORT} --overwrite --set seed=1")
    assert last("run").training.recipe["seed"] == 1
    assert not Path("run/.candle-new").exists()
