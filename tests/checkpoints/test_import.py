"""`candle import`, on small repositories with the traits of published ones."""

import runpy
import shutil
import textwrap
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch import nn

import candle_cli
from candle_cli.checkpoints.assets import Assets
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.cli.import_weights import _parse_argument
from candle_cli.imaging.arrays import to_float
from candle_cli.imaging.reading import read_image
from tests.support import photo, write_photos

HEADER = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
TWO_STAGES = """
    class Net(nn.Module):
        def __init__(self, width, bias=True):
            super().__init__()
            self.down = nn.Conv2d(3, width, 4, 4, bias=bias)
            self.norm = nn.BatchNorm2d(width)
            self.up = nn.ConvTranspose2d(width, 3, 4, 4)

        def forward(self, image):
            change = self.up(self.norm(self.down(image)))
            return change, image + change / 10
"""
IMPORT = "import theirs.pth -o ours.safetensors"
OWN = f"{IMPORT} --network repo/model.py:Net"
COMPLETE = f"{OWN} --arg width=5 --output-index 1"


def define(path, source):
    """Write a file of a repository, and return what it defines."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(HEADER + textwrap.dedent(source))
    return runpy.run_path(path)


def prefixed(prefix, network):
    return network.state_dict(prefix=prefix)


def assert_restores_like(forward, map_file=None, size=(64, 32), atol=1e-5):
    image = to_float(photo(size=size))
    with torch.no_grad():
        expected = forward(torch.from_numpy(image).permute(2, 0, 1)[None])
    restored = candle_cli.load("ours.safetensors", code="repo")(image, map_file)
    np.testing.assert_allclose(restored, expected[0].permute(1, 2, 0).clamp(0, 1), atol=atol)
    assert np.abs(restored - image).max() > 0.01


@pytest.fixture
def theirs():
    network = define("repo/model.py", TWO_STAGES)["Net"](5)
    network(torch.rand(2, 3, 8, 8))  # This moves BatchNorm's statistics.
    torch.save(network.state_dict(), "theirs.pth")
    return network.eval()


@pytest.mark.parametrize(
    "pack",
    [
        lambda net: net.state_dict(),
        lambda net: {"model_state_dict": prefixed("module.", net), "epoch": 3},
        lambda net: {"state_dict": prefixed("net.", net) | prefixed("lpips.", nn.Linear(1, 1))},
        lambda net: {"params": type(net)(5).state_dict(), "params_ema": net.state_dict()},
        lambda net: {"D": nn.Linear(1, 1).state_dict(), "G": prefixed("_orig_mod.", net)},
    ],
)
def test_the_weights_are_found_and_unchanged_and_run_as_in_their_repository(candle, theirs, pack):
    torch.save(pack(theirs), "theirs.pth")
    found = candle(f"{COMPLETE} --json").json
    assert (found["size_multiple"], found["working_size"]) == (4, "native")
    stored = Checkpoint.read(Path("ours.safetensors"))
    torch.testing.assert_close(stored.weights, prefixed("backbone.", theirs), rtol=0, atol=0)
    assert (stored.training.imported_from, stored.training.extra_data) == ("theirs.pth", None)
    assert_restores_like(lambda image: theirs(image)[1])


def test_the_printed_command_runs_on_any_size_and_info_says_whose_it_is(candle, theirs):
    command = candle(f"{COMPLETE} --root repo").out.splitlines()[-1]
    write_photos("INPUTS", ["a.png"], (37, 23))
    assert "mode whole" in candle(command.removeprefix("candle ")).out
    assert read_image(Path("results/a.png")).shape == (23, 37, 3)
    assert "someone else trained" in candle("info ours.safetensors --code repo").out


@pytest.mark.parametrize(
    ("line", "causes"),
    [
        (OWN, ["width", "--arg"]),
        (f"{OWN} --arg width=6", ["down.weight", "(5, 3, 4, 4)", "(6, 3, 4, 4)", "--arg"]),
        (f"{OWN} --arg width=5 --arg bias=False", ["the network lacks down.bias", "--arg"]),
        (f"{OWN} --arg width=5", ["0, 1", "--output-index"]),
        (f"{COMPLETE} --key ema", ["no weights under ema"]),
        (f"{IMPORT} --network model.py:Nett --root repo", ["Nett", "--network"]),
        (f"{IMPORT} --network hinet", ["--root"]),
        (f"{IMPORT} --network hinet --root repo", ["hinet_arch.py", "--root"]),
        (f"{IMPORT} --network hynet", ["FILE.py:CLASS", "hinet"]),
        (IMPORT, ["--network FILE.py:CLASS"]),
    ],
)
def test_a_failure_names_its_cause_and_the_flag(candle, theirs, line, causes):
    message = candle(line, code=1).err
    assert [cause for cause in causes if cause not in message] == []
    assert not Path("ours.safetensors").exists()


def test_a_missing_library_is_named(candle, theirs):
    Path("repo/model.py").write_text("import absent_library\nclass Net: ...")
    message = candle(OWN, code=1).err
    assert "absent_library" in message
    assert "pip install" in message


def test_one_of_several_networks_is_chosen_by_its_key(candle, theirs):
    torch.save({"G_A": type(theirs)(5).state_dict(), "G_B": theirs.state_dict()}, "theirs.pth")
    assert "--key" in candle(COMPLETE, code=1).err
    candle(f"{COMPLETE} --key G_B")
    assert_restores_like(lambda image: theirs(image)[1])


def test_only_an_earlier_import_is_replaced(candle, theirs, weights):
    candle(COMPLETE)
    candle(f"{COMPLETE} --working-size 64x48")
    assert Checkpoint.read(Path("ours.safetensors")).config.resize_to == (64, 48)
    before = weights.read_bytes()
    assert "--overwrite" in candle(f"{COMPLETE} -o {weights.name}", code=1).err
    assert weights.read_bytes() == before


def test_denormal_weights_are_stored_but_not_computed_with(candle, theirs):
    theirs.up.bias.data[0] = 1e-41
    torch.save(theirs.state_dict(), "theirs.pth")
    candle(COMPLETE)
    checkpoint = open_checkpoint("ours.safetensors", Assets(code=["repo"]))
    assert checkpoint.weights["backbone.up.bias"][0] > 0
    assert checkpoint.build(torch.device("cpu")).network.backbone.up.bias[0] == 0


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("False", False),
        ("false", False),
        ("None", None),
        ("1e-3", 0.001),
        ("(1, 2)", [1, 2]),
        ('["test","CSD"]', ["test", "CSD"]),
        ("cpu", "cpu"),
        ("1conv", "1conv"),
    ],
)
def test_an_argument_may_be_written_as_python_or_as_json(text, value):
    assert _parse_argument(f"key={text}") == ("key", value)


GAIN = """
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.ones(()))
            self.fixed = {fixed}

        def forward(self, image):
            return image * self.gain * self.fixed
"""


@pytest.mark.parametrize(
    "fixed",
    [
        'torch.load("init/half.pt")',
        'torch.load("init/half.pt", map_location="cuda")',
        "torch.tensor(0.5).cuda()",
        "torch.tensor(0.5).to(torch.device('cuda:0'))",
        "torch.full((), 0.5, device='cuda')",
        'torch.load("init/half.pt", map_location=lambda storage, _: storage.cuda())',
        "torch.cuda.FloatTensor([0.5]).to(torch.cuda.current_device())",
        "torch.tensor(0.5).type(torch.cuda.FloatTensor)",
        "nn.Parameter(torch.tensor(0.5)).cuda()",
        "[nn.Linear(1, 1).cuda(), nn.Linear(1, 1).to('cuda'), 0.5][2]",
    ],
)
@pytest.mark.parametrize("network", ["nets/model.py:Net --root repo", "repo/nets/model.py:Net"])
def test_a_constructor_may_need_its_own_folder_and_a_gpu(candle, fixed, network):
    define("repo/nets/model.py", GAIN.format(fixed=fixed))
    for folder, value in (("repo/init", 0.5), ("init", 9.0)):
        Path(folder).mkdir()
        with patch("torch.serialization.location_tag", lambda _: "cuda:3"):
            torch.save(torch.tensor(value), f"{folder}/half.pt")
    torch.save({"gain": torch.tensor(1.5)}, "theirs.pth")
    here = Path.cwd()
    candle(f"{IMPORT} --network {network} --device cpu")
    assert Path.cwd() == here
    assert_restores_like(lambda image: 0.75 * image)


def test_a_file_may_need_them_at_its_import_and_a_gpu_in_forward(candle):
    source = textwrap.dedent(GAIN.format(fixed="HALF")).replace("self.gain *", "self.gain.cuda() *")
    Path("repo").mkdir()
    Path("repo/model.py").write_text(f'{HEADER}HALF = torch.load("half.pt").cuda()\n{source}')
    torch.save(torch.tensor(0.5), "repo/half.pt")
    torch.save({"gain": torch.tensor(1.5)}, "theirs.pth")
    candle(OWN)
    assert_restores_like(lambda image: 0.75 * image)
    module = candle_cli.module("ours.safetensors", code="repo")
    module(torch.ones(1, 3, 2, 2)).sum().backward()
    assert module.backbone.gain.grad == 6


def test_subclasses_outside_their_clones_run_are_finetuned_and_are_released(candle, data):
    for name, fixed in (("one", 0.5), ("two", 0.25)):
        define(f"{name}/nets/model.py", GAIN.format(fixed=fixed))
        Path(f"{name}_sub.py").write_text(
            "from nets.model import Net\nclass Sub(Net):\n"
            "    def forward(self, image):\n        return super().forward(image) + 0.25"
        )
        torch.save({"gain": torch.tensor(1.0)}, "theirs.pth")
        line = f"import theirs.pth -o {name}.safetensors --network {name}_sub.py:Sub --root {name}"
        assert candle(f"{line} --json").json["code"] == [f"{name}_sub.py", name]
    image, code = to_float(photo()), ["one_sub.py", "two_sub.py", "one", "two"]
    for name, fixed in (("one", 0.5), ("two", 0.25)):
        restored = candle_cli.load(f"{name}.safetensors", code=code)(image)
        np.testing.assert_allclose(restored, image * fixed + 0.25, atol=1e-6)

    start = "--init two.safetensors --code two_sub.py --code two"
    candle(f"train data -o run {start} --set stages.continue.steps=1")
    shutil.rmtree("two")
    candle("infer data/gt/0_0.png -o out --weights run/last.safetensors --code run/code")
    assert "exactly" in candle("release out -o release").out


def test_weights_that_are_tested_without_eval_use_each_images_statistics(candle, theirs):
    candle(f"{COMPLETE} --no-eval")
    assert_restores_like(lambda image: theirs.train()(image)[1])
    module = candle_cli.module("ours.safetensors", code="repo")
    before = module.backbone.norm.running_mean.clone()
    module(torch.rand(1, 3, 8, 8)).sum().backward()
    assert torch.equal(module.backbone.norm.running_mean, before)
