import csv
import errno
import os
import shutil
import signal
from itertools import count
from pathlib import Path

import pytest
import torch

import candle_cli
from candle_cli.checkpoints.store import Checkpoint
from candle_cli.imaging.images import read_image, write_image
from candle_cli.metrics.fidelity import psnr
from candle_cli.training import step as learner
from candle_cli.training.step import TrainingStep
from tests.support import SET_REFINER, photo, start, wait_for, write_pairs

TRAIN = "train data --recipe tiny.toml --device cpu"
REFINE = f"--set {SET_REFINER} --set stages.second.trains=refiner"

pytestmark = pytest.mark.usefixtures("data")


def last(run):
    return Checkpoint.read(Path(run, "last.safetensors"))


def column(run, name):
    with open(f"{run}/metrics.csv", encoding="utf-8-sig") as file:
        return [row[name] for row in csv.DictReader(file) if row[name]]


def stop_after(monkeypatch, steps):
    accumulate, calls = TrainingStep.accumulate, count(1)

    def signal_during(self, batch):
        if next(calls) == steps:
            signal.raise_signal(signal.SIGINT)
        return accumulate(self, batch)

    monkeypatch.setattr(TrainingStep, "accumulate", signal_during)


def test_a_run_leaves_checkpoints_metrics_and_pictures(candle):
    outcome = candle(f"{TRAIN} -o run --set average_best=2 --set validate_every=2 --json").json
    assert (outcome["finished"], outcome["steps"], outcome["samples"]) == (True, 6, 12)
    assert column("run", "stage") == ["first"] * 2 + ["second"] * 4
    best = Checkpoint.read(Path("run/best.safetensors")).training
    assert best.validation["psnr"] == max(map(float, column("run", "psnr")))
    assert (best.extra_data, best.used_test_inputs) == (False, False)
    assert read_image(Path("run/curves.png")).std() > 0
    assert read_image(Path("run/samples.png")).std() > 0
    assert list(Path("run/tensorboard").iterdir())
    first, second = (Checkpoint.read(path).weights for path in Path("run/top").iterdir())
    mean = {key: (first[key] + second[key]) / 2 for key in first}
    torch.testing.assert_close(Checkpoint.read(Path("run/average.safetensors")).weights, mean)
    assert "--resume" in candle(f"{TRAIN} -o run", code=1).err


def test_a_small_model_overfits_four_pairs_by_8_db(candle):
    for split in ("train", "val"):
        write_pairs(f"four/{split}", 4)
    stage = "stages=[{name='only',crop=32,steps=70,batch=4,rate=5e-3}]"
    candle(f"train four -o run --recipe tiny.toml --set {stage}")
    restore = candle_cli.load("run/best.safetensors")
    for scene in range(4):
        lit = read_image(Path(f"four/train/input/{scene}_0.png"))
        assert psnr(restore(lit), photo(scene)) > psnr(lit, photo(scene)) + 8


@pytest.mark.parametrize("extras", ["", "--set ema=0.9 --set optimiser.weight_decay=0.1"])
def test_the_refiner_stage_leaves_the_backbone_bit_identical(candle, monkeypatch, extras):
    with monkeypatch.context() as patch:
        stop_after(patch, 2)
        candle(f"{TRAIN} -o run {REFINE} {extras}", code=1)
    before, unrefined = last("run"), candle_cli.load("run/last.safetensors")
    candle(f"{TRAIN} -o run {REFINE} {extras} --resume")
    after = last("run")
    assert (before.config.refiner, after.config.refiner.width) == (None, 4)
    assert all(torch.equal(after.weights[key], value) for key, value in before.weights.items())
    assert (candle_cli.load("run/last.safetensors")(photo()) != unrefined(photo())).any()


@pytest.mark.parametrize(
    ("steps", "extras"),
    [
        (1, ""),
        (3, f"--set ema=0.9 --set optimiser.method=muon {REFINE}"),
        (2, "--set model.network={kind='densesr',width=4,window=4,geometry='none',drop_path=0.5}"),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(candle, monkeypatch, steps, extras):
    candle(f"{TRAIN} -o whole {extras}")
    with monkeypatch.context() as patch:
        stop_after(patch, steps)
        assert f"after step {steps}" in candle(f"{TRAIN} -o broken {extras}", code=1).err
    candle(f"{TRAIN} -o broken {extras} --resume")
    assert column("broken", "rate") == column("whole", "rate")
    torch.testing.assert_close(last("broken").weights, last("whole").weights, atol=0, rtol=0)


def test_resuming_with_another_recipe_is_refused(candle):
    candle(f"{TRAIN} -o run")
    assert "stages.1.rate" in candle(f"{TRAIN} -o run --resume --set stages.1.rate=1", code=1).err


def test_init_takes_the_weights_alone(candle):
    candle(f"{TRAIN} -o first")
    candle(f"{TRAIN} -o second --init first/last.safetensors --set stages.*.rate=1e-12")
    torch.testing.assert_close(last("second").weights, last("first").weights)
    assert (last("second").training.steps, last("second").training.earlier_samples) == (6, 12)


def test_two_workers_match_one_and_validate_each_image_once(candle):
    shutil.rmtree("data")
    write_pairs("data/train", 4)
    write_pairs("data/val", 3)
    options = "--set stages.*.batch=3 --json"
    one = candle(f"{TRAIN} -o one {options}").json
    process = start(f"{TRAIN} -o two {options} --devices 2")
    out, error = process.communicate()
    assert process.returncode == 0, error
    assert out.count('"finished"') == 1
    assert column("two", "count") == ["3", "3"]
    assert float(column("two", "psnr")[-1]) == pytest.approx(one["last"]["psnr"], abs=0.01)
    torch.testing.assert_close(last("two").weights, last("one").weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "saving",
    ["--set stages.*.accumulate=2", "--set stages.*.checkpoint_activations=true", "--workers 1"],
)
def test_saving_memory_or_time_changes_nothing(candle, saving):
    candle(f"{TRAIN} -o plain")
    candle(f"{TRAIN} -o saving {saving}")
    torch.testing.assert_close(last("saving").weights, last("plain").weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_a_run_that_resumes(candle, ending):
    command = f"{TRAIN} -o run --set stages.1.steps=25 --set stages.1.crop=16 --workers 1"
    process = start(command if ending == signal.SIGTERM else command.replace("--workers 1", ""))
    wait_for(Path("run/state.pt").exists, process)
    process.send_signal(ending)
    assert "Traceback" not in process.communicate()[1]
    assert 2 <= last("run").training.steps < 27
    assert candle(f"{command} --resume --json").json["steps"] == 27


def test_a_full_disk_keeps_the_last_checkpoint_whole(candle, monkeypatch):
    write = Path.write_bytes

    def fill(path, data):
        if not Path("run/state.pt").exists():
            return write(path, data)
        write(path, data[:50])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill)
        assert "No space left" in candle(f"{TRAIN} -o run", code=1).err
    assert last("run").training.steps == 2
    assert candle(f"{TRAIN} -o run --resume --json").json["finished"]


def spoil_losses(monkeypatch, is_spoilt):
    calls, total_loss = count(), learner.total_loss
    monkeypatch.setattr(
        learner,
        "total_loss",
        lambda *arguments: total_loss(*arguments) * (torch.nan if is_spoilt(next(calls)) else 1),
    )


def test_a_nan_step_is_skipped_and_counted(candle, monkeypatch):
    spoil_losses(monkeypatch, lambda step: step == 3)
    assert candle(f"{TRAIN} -o run --json").json["skipped"] == 1
    assert all(weight.isfinite().all() for weight in last("run").weights.values())


def test_lasting_nan_stops_the_run_and_keeps_the_last_good_checkpoint(candle, monkeypatch):
    spoil_losses(monkeypatch, lambda step: step >= 2)
    assert "not been finite" in candle(f"{TRAIN} -o run --set stages.1.steps=50", code=1).err
    assert last("run").training.steps == 2


def test_a_batch_larger_than_the_data_set_trains(candle):
    write_pairs("two", 2)
    command = "train two -o run --recipe tiny.toml --set stages.*.batch=8 --json"
    assert candle(command).json["samples"] == 48


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set stages.second.crop=64", "second crops 64"),
        ("--set stages.second.loss.lpips=1", "alexnet"),
        ("--set stages.second.trains=refiner", "model.refiner"),
        ("--set model.network.guidance=normals", "normal/"),
        ("--set data.weights=[1,2]", "data.weights"),
        ("--init densesr-small", "--init does not fit"),
    ],
)
def test_what_would_fail_later_is_found_before_step_1(candle, monkeypatch, flags, message):
    monkeypatch.delattr(TrainingStep, "update")
    assert message in candle(f"{TRAIN} -o run {flags}", code=1).err


def test_a_pair_of_two_sizes_is_found_before_step_1(candle):
    write_image(Path("data/input/2_0.png"), photo(size=(40, 40)))
    assert "2_0.png is 40×40" in candle(f"{TRAIN} -o run", code=1).err


@pytest.mark.usefixtures("metric_weights")
def test_the_optional_losses_and_bf16_train(candle):
    terms = "--set stages.second.loss={lpips=0.1,frequency=0.1,colour=0.1,charbonnier=0.1}"
    assert candle(f"{TRAIN} -o run {terms} --set precision=bf16 --json").json["skipped"] == 0
    assert all(0 < float(loss) < 5 for loss in column("run", "loss"))


def test_relighting_trains_on_plain_photos_and_counts_as_extra_data(candle):
    relight = "--set data.relight={} --set data.relit_validation=3"
    assert (
        candle(f"train data/gt -o run --recipe tiny.toml {relight} --json").json["last"]["count"]
        == 3
    )
    assert last("run").training.extra_data
