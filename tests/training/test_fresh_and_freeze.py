"""`--fresh` starts some parameters anew, and a stage's `freeze` keeps some fixed."""

import re
import shlex
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.training.prefixes import is_under, is_under_any, suggest_prefixes
from tests.runs import TRAIN, last, stop_after

pytestmark = pytest.mark.usefixtures("data")

CODE = """\
from torch import nn
from candle_cli.nn import CANDLE

class Swapped(CANDLE):
    def __init__(self, token_width, **settings):
        super().__init__(token_width, **settings)
        for level in self.decoder:
            width = level.sffb.gate.in_channels
            level.sffb = nn.Sequential(nn.Conv2d(width, width, 1), nn.BatchNorm2d(width))

class Net(nn.Module):
    def __init__(self, kernel=1):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
        self.tail = nn.Sequential(nn.Conv2d(3, 3, kernel, padding="same"), nn.BatchNorm2d(3))

    def forward(self, image):
        return image + self.tail(self.body(image))

class Named(nn.Module):
    def __init__(self, kernel=1):
        super().__init__()
        self.backbone, self.refiner = nn.Conv2d(3, 3, kernel, padding="same"), nn.Conv2d(3, 3, 1)

    def forward(self, image):
        return image + self.refiner(self.backbone(image))
"""
STILL = "--set stages.*.steps=1 --set stages.*.lr=1e-30 --set stages.*.warmup_steps=0"
CONTINUE = "train data -o run --device cpu --init"


@pytest.fixture(autouse=True)
def _code(_isolated):
    Path("mine.py").write_text(CODE)


def changed(before, after):
    return {key for key in after if key not in before or not after[key].allclose(before[key])}


def test_fresh_parameters_are_those_of_a_new_run_and_the_rest_are_loaded(candle, weights):
    candle(f"{TRAIN} -o new {STILL}")
    candle(f"{TRAIN} -o run {STILL} --init {weights} --fresh guidance --fresh encoder.1.")
    start, new = Checkpoint.read(weights).weights, last("new").weights
    anew = ("backbone.guidance.", "backbone.encoder.1.")
    expected = {key: (new if key.startswith(anew) else start)[key] for key in start}
    torch.testing.assert_close(last("run").weights, expected)
    assert changed(start, expected)


@pytest.mark.parametrize(
    ("setting", "suggested"),
    [
        ("model.network.guidance=query", "--fresh guidance"),
        ("model.network=mine.py:Swapped", "--fresh 'decoder.*.sffb'"),
        ("model.network.blocks=[1,1,1,2]", "--fresh encoder.3.1"),
    ],
)
def test_a_mismatch_suggests_the_prefix_that_mends_it(candle, weights, setting, suggested):
    line = f"{CONTINUE} {weights} {STILL} --set {setting}"
    error = " ".join(candle(line, code=1).err.split())
    assert error.endswith(f"add {suggested}")
    candle(line, *shlex.split(suggested))
    moved = changed(Checkpoint.read(weights).weights, last("run").weights)
    assert moved
    assert all(is_under(key, shlex.split(suggested)[1]) for key in moved)


WORDS = st.lists(st.sampled_from(["a", "ab", "1", "10"]), min_size=2, max_size=2)
NAMES = st.sets(WORDS.map(lambda words: ".".join(["backbone", "part", *words, "weight"])))


@given(NAMES, NAMES)
def test_suggested_prefixes_cover_all_that_is_wrong(wrong, fitting):
    prefixes = suggest_prefixes(wrong, fitting - wrong)
    assert all(is_under_any(name, prefixes) for name in wrong)
    if prefixes != ["part"]:
        assert not any(is_under_any(name, prefixes) for name in fitting - wrong)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--fresh guidance", "name the weights with --init"),
        ("--init tiny.safetensors --fresh guide", "--fresh names guide.*choose from .*guidance"),
        ("--init tiny.safetensors --fresh guidance.fuze", "from guidance.select, guidance.fuse"),
        ("--set stages.1.freeze=['enc']", "stages.second.freeze names enc"),
        ("--set stages.1.freeze=['backbone']", "freezes every parameter"),
    ],
)
def test_a_wrong_prefix_is_refused(candle, weights, flags, expected):
    assert re.search(expected, " ".join(candle(f"{TRAIN} -o run {flags}", code=1).err.split()))


def test_frozen_parameters_and_statistics_stay_as_they_are_in_their_stage(candle, monkeypatch):
    own = "--set model.network=mine.py:Net --set ema=0.9 --set optimiser.weight_decay=0.1"
    candle(f"{TRAIN} -o start {own}")
    line = f"{TRAIN} {own} --init start/last.safetensors --set freeze_statistics=false"
    candle(f"{line} -o fixed --set stages.*.freeze=['body']")
    start = last("start").weights
    assert changed(start, last("fixed").weights) == {key for key in start if ".tail." in key}
    candle(f"{line} -o thawed --set stages.first.freeze=['body']")
    assert changed(start, last("thawed").weights) == set(start)


def test_only_fresh_layers_gather_statistics_also_after_resuming(candle, monkeypatch):
    own = "--set model.network=mine.py:Net"
    candle(f"{TRAIN} -o start {own}")
    line = f"{TRAIN} -o run {own} --init start/last.safetensors --fresh tail"
    with monkeypatch.context() as patch:
        stop_after(patch, 3)
        candle(line, code=1)
    assert "fresh" in candle(f"{line} --fresh body --resume", code=1).err
    candle(f"{line} --resume")
    counts = [last("run").weights[f"backbone.{n}.1.num_batches_tracked"] for n in ("body", "tail")]
    assert counts == [6, 6]  # The body keeps the 6 of its first run, and the tail counts anew.


def test_fresh_works_with_a_plain_state_dict(candle):
    candle(f"{TRAIN} -o start --set model.network=mine.py:Net")
    theirs = {key.removeprefix("backbone."): value for key, value in last("start").weights.items()}
    torch.save(theirs, "theirs.pth")
    wider = "--set model.network=mine.py:Net --set model.network.args.kernel=3"
    line = f"{TRAIN} -o run --init theirs.pth {wider} {STILL}"
    assert "--fresh" in candle(line, code=1).err
    candle(f"{line} --fresh tail")
    torch.testing.assert_close(last("run").weights["backbone.body.0.bias"], theirs["body.0.bias"])


def test_fresh_parameters_of_a_spandrel_network_are_not_the_files(candle):
    from spandrel.architectures.NAFNet import NAFNet

    theirs = NAFNet(width=4, middle_blk_num=1, enc_blk_nums=[1], dec_blk_nums=[1]).state_dict()
    torch.save({key: value + 1 for key, value in theirs.items()}, "theirs.pth")
    candle(f"{CONTINUE} theirs.pth --fresh network.ending {STILL} --set stages.0.crop=32")
    means = [
        last("run").weights[f"backbone.network.{n}.weight"].mean() for n in ("intro", "ending")
    ]
    assert means == pytest.approx([1, 0], abs=0.1)


def test_a_refiner_that_is_added_to_weights_is_trained(candle, weights):
    candle(f"{CONTINUE} {weights} --set model.refiner=mine.py:Net --set stages.0.steps=2")
    assert last("run").weights["refiner.body.1.num_batches_tracked"] == 2


def test_a_users_modules_called_backbone_and_refiner_are_not_the_models(candle):
    candle(f"{TRAIN} -o start --set model.network=mine.py:Named")
    line = f"train data --init start/last.safetensors --code mine.py {STILL}"
    candle(f"{line} -o refined --set model.refiner=mine.py:Net")
    moved = changed(last("start").weights, last("refined").weights)
    assert {key.partition(".")[0] for key in moved} == {"refiner"}
    assert "backbone.backbone" in candle(f"{line} -o run --fresh backbone", code=1).err
    wider = f"{line} -o run --set model.network.args.kernel=3"
    assert candle(wider, code=1).err.split()[-2:] == ["--fresh", "backbone.backbone.weight"]


def test_a_fresh_refiner_that_no_stage_trains_is_not_saved(candle):
    refined = f"{TRAIN} --set model.refiner=mine.py:Net"
    candle(f"{refined} -o start --set stages.*.trains=both")
    candle(f"{refined} -o run --init start/last.safetensors --fresh refiner")
    assert last("start").config.refiner
    assert not last("run").config.refiner


def test_a_runs_own_recipe_does_not_wipe_the_part_that_it_trained(candle, weights):
    candle(f"{CONTINUE} {weights} --fresh guidance --set stages.0.steps=1")
    again = f"train data -o again --init run/last.safetensors --recipe run/recipe.json {STILL}"
    assert "--set fresh=[]" in " ".join(candle(again, code=1).err.split())
    candle(f"{again} --set fresh=[]")
    assert not changed(last("run").weights, last("again").weights)
