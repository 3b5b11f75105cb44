"""What commands say about images that were trained on, and about training on a second data set."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.data.dataset import find_data_set
from candle_cli.data.leakage import find_leakage, origins_of
from candle_cli.imaging.files import list_images
from candle_cli.storage.records import TrainingRecord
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
    assert len(find_leakage(origins, list_images(Path(place))).leaked) == count


@pytest.mark.parametrize(
    ("trained", "scored", "stored", "expected"),
    [
        (["train"], "set/test/gt", False, (0, 2)),
        (["train"], "ready/test/gt", False, (0, 2)),
        (["train"], "elsewhere", True, (0, 2)),
        (["train"], "elsewhere", False, (2, 0)),
        (["train"], "set/train/gt", True, (4, 0)),
        (["train", "test"], "set/test/gt", True, (3, 0)),
    ],
)
def test_a_benchmarks_own_overlap_is_not_a_leak(candle, trained, scored, stored, expected):
    write_pairs("set/train", 4)
    write_pairs("set/test", 3, first=2)
    shutil.copytree("set/test/gt", "elsewhere")
    assert "2 of the 3 test pairs" in candle("prepare set -o ready --size 24x16").err
    splits = find_data_set(Path("set")).splits
    origins = origins_of(pair for split in trained for pair in splits[split])
    overlap = origins_of(splits["train"]) & origins_of(splits["test"]) if stored else ()
    found = find_leakage(origins, list_images(Path(scored)), overlap)
    assert (len(found.leaked), len(found.overlap)) == expected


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
def test_the_mean_of_models_of_two_data_sets_may_have_extra_data(candle, weights):
    write_pairs("first", 3, first=10)
    trained_on(weights, "first", "a.safetensors")
    trained_on(weights, "data", "b.safetensors")
    for second, extra in (("a", False), ("b", None)):
        ran = candle(f"average a.safetensors {second}.safetensors -o {second}2.safetensors --json")
        assert ran.json["extra_data"] is extra


def test_the_mean_of_two_seeds_is_refused(candle):
    config = tiny_config()
    for seed in range(2):
        torch.manual_seed(seed)
        weights = config.build(config.load_encoder()).state_dict()
        Checkpoint(config, weights, TrainingRecord()).write(Path(f"{seed}.safetensors"))
    line = "average 0.safetensors 1.safetensors -o mean.safetensors"
    assert "candle ensemble" in candle(line, code=1).err
    assert not Path("mean.safetensors").exists()
    candle(f"{line} --allow unrelated-weights")
    assert Checkpoint.read(Path("mean.safetensors")).training.allowed == ("unrelated-weights",)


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
