"""`candle import`, on small repositories with the traits of published ones."""

import runpy
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import candle_cli
from candle_cli.checkpoints.assets import Assets
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.cli.import_weights import _parse_argument
from candle_cli.encoders.dino import Encoder, EncoderConfig
from candle_cli.imaging.arrays import to_float
from candle_cli.imaging.reading import read_image
from candle_cli.models.baselines import BASELINES
from tests.support import TINY_ENCODER, photo, stir, write_photos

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


def assert_restores_like(forward, map_file=None):
    image = to_float(photo(size=(64, 32)))
    with torch.no_grad():
        expected = forward(torch.from_numpy(image).permute(2, 0, 1)[None])
    restored = candle_cli.load("ours.safetensors", code="repo")(image, map_file)
    np.testing.assert_allclose(restored, expected[0].permute(1, 2, 0).clamp(0, 1), atol=1e-5)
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


@pytest.fixture
def ifblend(candle):
    source = """
        class IFBlend(nn.Module):
            def __init__(self, in_channels, device="cuda", use_gcb=False, blend=False):
                super().__init__()
                self.in_conv = nn.Conv2d(3, in_channels, 1, device=device)
                self.gcb = nn.Conv2d(in_channels, 3, 1) if use_gcb else None
                self.gcb.load_state_dict(torch.load("pretrained.pth")["model"])

            def forward(self, image):
                return self.gcb(self.in_conv(image)).sigmoid()
    """
    torch.save({"model": nn.Conv2d(4, 3, 1).state_dict()}, "pretrained.pth")
    network = stir(define("repo/ifblend.py", source)["IFBlend"](4, "cpu", use_gcb=True))
    Path("pretrained.pth").unlink()
    torch.save({"model_state_dict": prefixed("module.", network)}, "theirs.pth")
    candle(f"{IMPORT} --network ifblend --root repo")
    return network


def test_ifblend_needs_neither_cuda_nor_its_pretrained_file(ifblend):
    assert_restores_like(ifblend)


def test_a_baseline_is_finetuned_and_ranked_against_its_start(candle, ifblend, data):
    stage = "--set stages.continue.steps=10 --set stages.continue.lr=0.02"
    candle(f"train data -o run --init ours.safetensors --code repo {stage}")
    both = "ours.safetensors run/last.safetensors --code repo"
    table = candle(f"evaluate {both} --data data --metrics psnr").out
    assert table.index("last") < table.index("ours")
    assert "imported from theirs.pth" in candle("info run/last.safetensors --code run/code").out


def test_promptnorm_gets_normals_from_0_to_1(candle):
    source = """
        class PromptNorm(nn.Module):
            def __init__(self, decoder=False):
                super().__init__()
                self.mix = nn.Conv2d(3, 3, 1) if decoder else None

            def forward(self, image, depth_map):
                return self.mix(image) / 4 + depth_map / 2
    """
    network = define("repo/model.py", source)["PromptNorm"](decoder=True)
    torch.save({"state_dict": prefixed("net.", network)}, "theirs.pth")
    assert "--maps" in candle(f"{IMPORT} --network promptnorm --root repo").out
    normals = nn.functional.normalize(torch.randn(1, 3, 32, 64))
    np.save("normals.npy", normals[0].numpy())
    assert_restores_like(lambda image: network(image, normals / 2 + 0.5), "normals.npy")


def test_the_authors_candle_gets_stacked_tokens_and_keeps_its_refiner(candle):
    backbone = """
        class CANDLE(nn.Module):
            def __init__(self, dino_dim, query_dim, **switches):
                super().__init__()
                self.dino_to_query = nn.ModuleList([nn.Conv2d(dino_dim, query_dim, 1)])

            def forward(self, image, tokens):
                query = self.dino_to_query[0](tokens[:, 0] + 2 * tokens[:, 3])
                return image + F.interpolate(query, image.shape[2:])
    """
    refiner = """
        class RefineNAFNet(nn.Module):
            def __init__(self, width, **counts):
                super().__init__()
                self.intro = nn.Conv2d(3, width, 1)

            def forward(self, image):
                return self.intro(image).sigmoid()
    """
    encoder = Encoder.load(EncoderConfig(name=TINY_ENCODER))
    coarse = define("repo/model.py", backbone)["CANDLE"](encoder.width, 3)
    refine = define("repo/refine_nafnet.py", refiner)["RefineNAFNet"](3)
    saved = prefixed("coarse.", coarse) | prefixed("refine.", refine)
    saved |= prefixed("lpips_loss.", nn.Linear(1, 1))
    torch.save({"state_dict": saved}, "theirs.pth")
    line = f"{IMPORT} --network authors-candle --root repo"
    assert "--encoder" in candle(line, code=1).err
    found = candle(f"{line} --encoder {TINY_ENCODER} --json").json
    assert sorted(found["files"]) == ["model.py", "refine_nafnet.py"]
    assert_restores_like(lambda image: refine(coarse(image, torch.stack(encoder(image), 1))))


@pytest.mark.parametrize(
    ("name", "shapes", "settings"),
    [
        (
            "rln2",
            {
                "encoder.downsample_layers.0.0.weight": (256, 3, 4, 4),
                "dwtl_1.conv.weight": (1,),
                **{f"inner_stage.{block}.gamma": (1,) for block in range(4)},
            },
            {"variant": "Lf", "args": {"num_blocks": 4}},
        ),
        (
            "hinet",
            {
                "conv_01.weight": (32, 3, 3, 3),
                **{f"down_path_1.{level}.conv_1.weight": (1,) for level in range(5)},
                **{f"down_path_1.{level}.norm.weight": (1,) for level in (3, 4)},
            },
            {"args": {"wf": 32, "depth": 5, "hin_position_left": 3, "hin_position_right": 4}},
        ),
    ],
)
def test_a_baselines_variant_is_read_from_its_weights(name, shapes, settings):
    assert BASELINES[name].read_settings(shapes) == settings


@given(st.integers(1, 999), st.integers(1, 4000))
def test_mambairs_ratio_gives_back_the_saved_width(width, inner):
    scan = "layers.0.residual_group.blocks.0.self_attention"
    shapes = {"conv_first.weight": (width,), f"{scan}.out_norm.weight": (inner,)}
    assert int(BASELINES["mambair"].read_settings(shapes)["args"]["mlp_ratio"] * width) == inner
