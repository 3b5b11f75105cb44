"""Networks with the habits of published repositories."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import candle_cli
from candle_cli.checkpoints.assets import Assets
from candle_cli.checkpoints.checkpoint import open_checkpoint
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.tensors import CPU
from candle_cli.metrics.fidelity import psnr
from candle_cli.models.config import ModelConfig
from candle_cli.models.priors import Priors
from candle_cli.models.trial import try_model
from candle_cli.training.batches import Batch
from tests.runs import column, last, stop_after, tiny_trainer
from tests.support import photo, write_pairs

RECIPE = """\
stages = [{ name = "only", crop = 32, steps = 4, batch = 2, lr = 3e-2 }]
validate_every = 2
loss.ssim = 0
model = { working_size = [48, 32], network.kind = "mine.py:Net" }
"""
TRAIN = "train data --recipe tiny.toml --device cpu"


def network(forward="return x + self.mix(x)", mix="nn.Conv2d(3, 3, 1)", more="", path="mine.py"):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(f"""\
import random, numpy, torch, torch.nn.functional as F
from torch import nn
{more}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = {mix}

    def forward(self, x):
        {forward}
""")


def build(**fields):
    config = ModelConfig.parse({"network": {"kind": "mine.py:Net", **fields}}, "test")
    config = config.with_code(["mine.py"])
    return config, config.build(None)


@pytest.fixture(autouse=True)
def _project():
    write_pairs(Path("data/train"), scenes=2)
    write_pairs(Path("data/val"), scenes=1, first=5)
    Path("tiny.toml").write_text(RECIPE)


def restored(run, code="mine.py"):
    model = candle_cli.load(f"{run}/last.safetensors", code=code)
    return model(read_image(Path("data/val/input/5_0.png")))


def test_members_with_the_same_file_names_each_run_their_own_code(candle):
    for owner, activation in (("ann", "ReLU"), ("bob", "Tanh")):
        network("return x + Act()(self.mix(x))", more="from acts import Act", path=f"{owner}/m.py")
        Path(owner, "acts.py").write_text(f"from torch.nn import {activation} as Act")
        candle(f"{TRAIN} -o {owner}/run --set model.network.kind={owner}/m.py:Net")
    alone = [restored(f"{owner}/run", f"{owner}/m.py") for owner in ("ann", "bob")]
    Path("ann").rename("one"), Path("bob").rename("two")
    members = "one/run/last.safetensors two/run/last.safetensors"
    ran = candle(f"ensemble {members} -o mix --inputs data/val/input --code two --code one/m.py")
    assert "changed" not in ran.err
    assert np.abs(read_image(Path("mix/5_0.png")) - np.mean(alone, 0)).max() <= 1


def test_edited_code_is_refused_and_the_runs_copy_still_works(candle, monkeypatch):
    network("return x + GAIN * self.mix(x)", more="from parts import GAIN")
    Path("parts.py").write_text("GAIN = 1")
    Path("loss.py").write_text("own = lambda a, b: (a - b).square().mean()")
    flags = "--set loss.loss.py:own=1"
    candle(f"{TRAIN} -o whole {flags}")
    with monkeypatch.context() as patch:
        stop_after(patch, 2)
        candle(f"{TRAIN} -o run {flags}", code=1)
    shutil.copytree("run", "edited")
    before = restored("whole")

    Path("parts.py").write_text("GAIN = 2")
    infer = "infer data/val/input -o out --weights whole/last.safetensors --code"
    assert "--code whole/code" in candle(f"{infer} mine.py", code=1).err
    assert "--code whole/code" in candle(infer.removesuffix(" --code"), code=1).err
    assert "changed" not in candle(f"{infer} whole/code").err
    np.testing.assert_array_equal(read_image(Path("out/5_0.png")), before)
    assert "parts.py" in candle(f"{TRAIN} -o next --init whole/last.safetensors", code=1).err

    assert "changed" not in candle("train data -o run --resume --code run/code").err
    torch.testing.assert_close(last("run").weights, last("whole").weights, atol=0, rtol=0)
    assert "--code edited/code" in candle(f"{TRAIN} -o edited {flags} --resume", code=1).err
    candle(f"{TRAIN} -o edited {flags} --resume --allow edited-code")
    assert last("edited").training.allowed == ("edited-code",)
    copies = {path.parent.name: path.read_text() for path in Path("edited").glob("*/parts.py")}
    assert copies == {"code": "GAIN = 1", "code-from-step-3": "GAIN = 2"}


def test_a_file_that_the_constructor_imports_by_a_computed_name_is_recorded(candle):
    network(mix="__import__('la' + 'yers').make()")
    Path("layers.py").write_text("import torch\nmake = lambda: torch.nn.Conv2d(3, 3, 1)")
    candle(f"{TRAIN} -o run")
    Path("mine.py").unlink()
    checkpoint = open_checkpoint("run/last.safetensors", Assets(code=["run"]))
    assert set(checkpoint.config.network.files) == {"mine.py", "layers.py"}


def test_a_published_state_dict_starts_a_run(candle):
    network("return self.mix(x)")
    gains = torch.diag(1 / torch.tensor([1.0, 0.7, 0.45]))[..., None, None]
    weights = {"module.mix.weight": gains, "module.mix.bias": torch.zeros(3)}
    torch.save({"params": weights}, "theirs.pth")
    candle(f"{TRAIN} -o run --init theirs.pth --set stages.0.lr=1e-6")
    assert float(column("run", "psnr")[-1]) > 45
    record = last("run").training
    assert (record.extra_data, record.started_from.imported_from) == (None, "theirs.pth")


FOLDING = """
class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.zeros(3, 3), requires_grad=False)
        self.extra, self.folded = nn.Parameter(torch.zeros(3, 3)), False

    def train(self, mode=True):
        if mode == self.folded:
            self.base.data += (-1 if mode else 1) * self.extra.detach()
            self.folded = not mode
        return super().train(mode)

    def forward(self, x):
        return F.conv2d(x, (self.base if self.folded else self.base + self.extra)[..., None, None])
"""


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize(
    ("mix", "ema"),
    [
        ("Adapter()", 0),
        ("Adapter()", 0.9),
        ("nn.utils.weight_norm(nn.Conv2d(3, 3, 1))", 0.9),
        ("nn.LazyConv2d(3, 1)", 0.9),
    ],
)
def test_unusual_layers_learn_and_are_saved_as_they_were_validated(candle, mix, ema):
    network(mix=mix, more=FOLDING)
    candle(f"{TRAIN} -o run --set ema={ema}")
    first, final = map(float, column("run", "psnr"))
    assert final > first + 0.1
    assert psnr(restored("run"), photo(5)) == pytest.approx(final, abs=0.01)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_network_may_change_its_input_in_place(layout):
    network("return x.mul_(2)")
    image = torch.ones(1, 3, 8, 8).contiguous(memory_format=layout)
    model = build()[1]
    model.backbone.channels_last = layout == torch.channels_last
    assert (model(image, Priors()) == 2).all()
    assert (image == 1).all()


def test_a_network_that_draws_random_numbers_is_repeatable(candle):
    noise = "(random.random() + numpy.random.rand() + torch.rand(()))"
    network(f"return x + 0.1 * {noise} * self.mix(x)")
    for run in "ab":
        candle(f"{TRAIN} -o {run}")
    torch.testing.assert_close(last("a").weights, last("b").weights, atol=0, rtol=0)
    state = np.random.get_state()[1].copy()
    first = restored("a")
    np.testing.assert_array_equal(np.random.get_state()[1], state)
    np.random.rand()
    np.testing.assert_array_equal(restored("a"), first)


def pooled(step):
    return f"return x + F.interpolate(F.avg_pool2d(self.mix(x), {step}), scale_factor={step})"


@pytest.mark.parametrize("step", [1, 2, 8, 14, 48, 128])
def test_the_size_multiple_is_found_by_trial(step):
    network(pooled(step))
    config, model = build()
    assert try_model(config, model, None, CPU).network.size_multiple == step
    assert model(torch.rand(1, 3, 37, 51), Priors()).shape == (1, 3, 37, 51)


def test_an_undeclared_size_multiple_trains_and_is_stored(candle):
    network(pooled(32))
    candle(f"{TRAIN} -o run")
    assert last("run").config.network.size_multiple == 32
    assert restored("run").shape == (32, 48, 3)


@pytest.mark.parametrize(
    ("returned", "index", "gain"),
    [
        ("[x[..., ::2, ::2], 2 * x, None]", None, 2),
        ("{'map': x[:, :1], 'image': 3 * x}", None, 3),
        ("[x, 2 * x], [3 * x], 4 * x", 2, 3),
        ("x, 2 * x", -1, 2),
    ],
)
def test_the_result_is_the_output_with_the_inputs_shape_or_the_chosen_one(returned, index, gain):
    network(f"return {returned}")
    assert (build(output_index=index)[1](torch.ones(1, 3, 8, 8), Priors()) == gain).all()


def test_a_loss_on_all_outputs_and_the_input_gives_the_authors_gradient():
    losses = """
def published(restored, gt, *, outputs, image):
    half, light, _ = outputs
    return F.mse_loss(half, F.avg_pool2d(gt, 2)) + F.l1_loss(light, image.amax(1, keepdim=True))

def usual(input, image):
    return F.mse_loss(input, image)
"""
    heads = "nn.ModuleList(nn.Conv2d(3, n, 1) for n in (3, 1, 3))"
    returned = "self.mix[0](F.avg_pool2d(x, 2)), self.mix[1](x), self.mix[2](x)"
    network(f"return {returned}", heads, losses)
    terms = ["loss.l1=0", "loss.mine.py:published=0.5", "loss.mine.py:usual=1"]
    stages = "stages=[{name='a',crop=16,steps=1,lr=1},{name='b',crop=16,steps=1,batch=2,lr=1}]"
    # With this multiple, candle pads the crop, and must take the padding off every output.
    trainer = tiny_trainer(stages, *terms, "model.network.size_multiple=12")
    theirs, (image, gt) = trainer.model.backbone, torch.rand(2, 2, 3, 16, 16)
    half, light, result = theirs(image)
    loss = F.mse_loss(half, F.avg_pool2d(gt, 2)) + F.l1_loss(light, image.amax(1, keepdim=True))
    expected = torch.autograd.grad(0.5 * loss + F.mse_loss(result, gt), list(theirs.parameters()))
    trainer.train_step([Batch(image[:1], gt[:1]), Batch(image[1:], gt[1:])], {"backbone": 0}, 0)
    torch.testing.assert_close([weight.grad for weight in theirs.parameters()], list(expected))


@pytest.mark.parametrize(
    ("forward", "flags", "message"),
    [
        ("return x, self.mix(x)", "", "are: 0, 1.\nChoose the restored image with --output-index"),
        ("return x, x[:, :1]", "--set model.network.output_index=1", "are: 0."),
        ("return x + torch.zeros(1, device='cuda:99')", "", "mine.py, line 11"),
        ("return self.mix(x)", "--set loss.mine.py:bad=1", "IndexError"),
    ],
)
def test_a_fault_is_named_before_step_1(candle, forward, flags, message):
    network(forward, more="bad = lambda restored, gt, outputs: outputs[3].mean()")
    assert message in candle(f"{TRAIN} -o run {flags}", code=1).err
    assert not Path("run").exists()


@pytest.mark.usefixtures("offline")
def test_a_second_argument_that_is_not_called_priors_is_remarked_on(candle):
    network("return self.mix(x * shade)")
    Path("mine.py").write_text(Path("mine.py").read_text().replace("self, x", "self, x, shade"))
    assert "second argument, shade" in candle(f"{TRAIN} -o run", code=1).err
