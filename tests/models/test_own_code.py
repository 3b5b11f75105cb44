"""A user's network, loss and metric."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import candle_cli
from candle_cli.api import train
from candle_cli.imaging.reading import read_image
from candle_cli.metrics.fidelity import psnr
from candle_cli.training.state import read_saved_run
from tests.runs import TRAIN, column, last, stop_after
from tests.support import TINY_RECIPE, photo

pytestmark = pytest.mark.usefixtures("data")

CODE = """\
from pathlib import Path
from subprocess import run
import torch
from torch import nn

Path("imported").touch()

class Net(nn.Module):
    size_multiple = 4

    def __init__(self, width=4):
        super().__init__()
        self.down, self.norm = nn.Conv2d(3, width, 4, 4), nn.BatchNorm2d(width)
        self.up = nn.ConvTranspose2d(width, 3, 4, 4)
        self.fixed = nn.Parameter(torch.ones(1), requires_grad=False)

    def forward(self, image):
        image.view(-1)  # Plain code expects the plain layout.
        return image + self.fixed * self.up(self.norm(self.down(image)))

class Guided(nn.Module):
    def __init__(self, token_width):
        super().__init__()
        self.project = nn.Conv2d(token_width, 3, 1)

    def forward(self, image, priors):
        return image + priors.aligned(self.project(priors.semantic[-1]), image.shape[2:])

class Curious(Net):
    def forward(self, image):
        return super().forward(image) if image.max() > 0 else image

class Halving(Net):
    def forward(self, image):
        return super().forward(image)[..., ::2, ::2]

def edges(restored, truth):
    return (restored - truth).diff().abs().mean()

def each_image(restored, truth):
    return (restored - truth).abs().mean((1, 2, 3))

def mae(result, truth):
    return abs(result - truth).mean()
"""
NET = "--set model.network.kind=mine.py:Net"


@pytest.fixture(autouse=True)
def _code():
    Path("mine.py").write_text(CODE)


def test_a_network_with_batch_norm_trains_with_ema_and_resumes(candle, monkeypatch):
    flags = f"{NET} --set model.network.args.width=6 --set ema=0.9 --set optimizer.method=muon"
    candle(f"{TRAIN} -o whole {flags}")
    with monkeypatch.context() as patch:
        stop_after(patch, 1)
        candle(f"{TRAIN} -o broken {flags}", code=1)
    # One step in, the average has moved nine tenths of the way from its start of 0.
    trained = read_saved_run(Path("broken")).trainer["model"]["backbone.norm.running_mean"]
    assert trained.abs().min() > 0
    torch.testing.assert_close(last("broken").weights["backbone.norm.running_mean"], 0.9 * trained)
    assert "--code mine.py" in candle("train data -o broken --resume", code=1).err
    candle(f"{TRAIN} -o broken {flags} --resume")
    torch.testing.assert_close(last("broken").weights, last("whole").weights, atol=0, rtol=0)
    assert last("whole").weights["backbone.fixed"] == 1
    assert last("whole").weights["backbone.norm.num_batches_tracked"] == 6


def test_a_skipped_step_leaves_batch_norm_clean(candle, monkeypatch):
    Path("once.py").write_text(
        CODE + "class Once(Net):\n"
        "    calls = 0\n"
        "    def forward(self, image):\n"
        "        self.calls += self.training\n"
        "        fails = self.training and self.calls == 2\n"
        "        return super().forward(image * torch.nan if fails else image)\n"
    )
    flags = "--set model.network.kind=once.py:Once --json"
    assert candle(f"{TRAIN} -o run {flags}").json["skipped"] == 1
    assert all(weight.isfinite().all() for weight in last("run").weights.values())


def test_a_checkpoint_imports_nothing_until_it_is_given_the_code(candle):
    terms = "--set loss.mine.py:edges=0.5 --set best_metric=mine.py:mae"
    best = candle(f"{TRAIN} -o run {NET} {terms} --json").json["best"]
    assert best["mae"] == min(map(float, column("run", "mae")))
    assert best["loss"] == pytest.approx(
        best["loss/l1"] + 0.7 * best["loss/ssim"] + 0.5 * best["loss/edges"]
    )
    Path("imported").unlink()
    Path("mine.py").write_text(f"{CODE}# Edited, so that an import would run it again.")
    commands = [
        "info run/best.safetensors",
        "infer data/input -o out --weights run/best.safetensors",
        "ensemble run/best.safetensors data/gt --inputs data/input -o blend",
        "train data -o next --init run/best.safetensors --set stages.0.steps=1",
    ]
    for command in commands:
        assert "--code mine.py" in candle(command, code=1).err
    assert not Path("imported").exists()
    for command in commands:
        assert "--allow edited-code" in candle(f"{command} --code mine.py", code=1).err
    Path("mine.py").unlink()
    Path("renamed.py").write_text(CODE)
    for command in commands:
        candle(f"{command} --code renamed.py")
    candle("package-submission blend --extra-data --runtime 1 --cpu")


@pytest.mark.parametrize("mode", ["guided", "tiled"])
def test_a_network_that_takes_priors_gets_tokens_in_training_and_in_tiles(candle, mode):
    Path("beside").mkdir()
    Path("mine.py").rename("beside/mine.py")
    recipe = (
        'extends = "../tiny.toml"\ndata.context = "whole"\nmodel.network.kind = "mine.py:Guided"'
    )
    Path("beside/guided.toml").write_text(recipe)
    candle("train data -o run --recipe beside/guided.toml")
    assert last("run").config.uses_encoder
    image = photo(size=(150, 101))
    restored = candle_cli.load("run/last.safetensors", code="beside/mine.py", mode=mode, tta="d4")(
        image
    )
    assert restored.shape == image.shape
    assert not np.array_equal(restored, image)


def test_a_network_that_cannot_be_counted_still_gets_a_plan(candle):
    ran = candle(f"{TRAIN} -o run --set model.network.kind=mine.py:Curious --dry-run --json")
    assert "cannot be estimated" in ran.err
    assert [stage["gigabytes"] for stage in ran.json["stages"]] == [None, None]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set model.network.kind=mine.py:Absent", "no class or function called Absent"),
        ("--set model.network.kind=other.py:Net", "no Python file at other.py"),
        ("--set model.network.kind=mine.py:run", "neither an nn.Module"),
        ("--set model.network.kind=mine.py:Halving", "returned (1, 3, 32, 32)"),
        ("--set model.network.kind=mine", "FILE.py:NAME"),
        (f"{NET} --set model.network.args.depth=3", "depth"),
        (f"{NET} --set stages.1.checkpoint_activations=true", "set_grad_checkpointing"),
        ("--set stages.1.loss.mine.py:each_image=1", "scalar tensor"),
        ("--set metrics=['fid']", "one image at a time"),
    ],
)
def test_a_mistake_in_the_users_code_is_named(candle, flags, message):
    assert message in candle(f"{TRAIN} -o run {flags}", code=1).err
    assert not Path("run/state.pt").exists()


def test_a_network_that_spandrel_knows_is_finetuned_from_its_weights(candle):
    from spandrel.architectures.NAFNet import NAFNet

    network = NAFNet(width=4, middle_blk_num=1, enc_blk_nums=[1], dec_blk_nums=[1])
    torch.save({"params": network.state_dict()}, "theirs.pth")
    stage = "stages=[{name='only',crop=32,steps=8,batch=2,lr=1e-2}]"
    command = f"train data -o run --init theirs.pth --set model.working_size=[48,32] --set {stage}"
    candle(command)
    candle(f"{command} --resume")
    lit = read_image(Path("data/input/0_0.png"))
    before, after = (candle_cli.load(name)(lit) for name in ("theirs.pth", "run/last.safetensors"))
    assert psnr(after, photo(0)) > psnr(before, photo(0)) + 1
    assert last("run").training.extra_data is None
    assert candle("info run/last.safetensors --json").json["gmacs"] > 0


def test_training_from_python_takes_a_dict_and_prints_nothing(capsys):
    result = train("data", "run", tomllib.loads(TINY_RECIPE), overrides=["stages.*.lr=1e-3"])
    assert (result["finished"], result["steps"]) == (True, 6)
    assert capsys.readouterr() == ("", "")
