"""Each part of a recipe is a built-in name or FILE.py:NAME, with arguments."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import candle_cli
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import to_float
from candle_cli.training.augmentation import Augmentation, AugmentPart
from candle_cli.training.recipe_io import load_recipe
from tests.runs import TRAIN, column, last, stop_after
from tests.support import photo

pytestmark = pytest.mark.usefixtures("data")

GUIDANCE = """\
import torch
from torch import nn
from candle_cli.nn import CANDLE, DOG, Guidance

class Film(Guidance):
    def __init__(self, token_width, widths, layer=-1):
        super().__init__()
        self.layer = layer
        self.scale = nn.ModuleList(nn.Conv2d(token_width, width, 1) for width in widths)

    def after_level(self, level, features, priors):
        scale = self.scale[level](priors.semantic[self.layer])
        return features * (1 + priors.aligned(scale, features.shape[2:]))

class Blind(Guidance):
    uses_dino = False

    def after_level(self, level, features, priors):
        return features * 0.5

class SameDog(DOG): ...

class SameNetwork(CANDLE): ...

class Plain(nn.Module): ...

class OnlyForward(Guidance):
    def forward(self, features): return features

class Narrow(Guidance):
    def after_level(self, level, features, priors): return features[:, :1]

class Silent(Guidance):
    def after_level(self, level, features, priors): pass

class Wider(Guidance):
    def at_input(self, pixels, priors): return torch.cat([pixels, pixels], 1)

class Unsteered(Guidance):
    def guides(self, priors, sizes): return [None] * 4

class OneGuide(Guidance):
    steers = "query"
    def guides(self, priors, sizes): return [None]

class Raising(Guidance):
    def after_level(self, level, features, priors): return features + priors.semantic[0]
"""
OTHERS = """\
import random
import numpy as np
from os import system
from torch import nn

class Refiner(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, width, 4, 4), nn.ConvTranspose2d(width, 3, 4, 4)

    def forward(self, image):
        return image + 0.1 * self.up(self.down(image))

class Grey(nn.Module):
    def forward(self, image): return image[:, :1]

def power(restored, gt, exponent):
    return (restored - gt).abs().pow(exponent).mean()

def noise(image, gt, rng, sigma=0.01):
    return image + rng.normal(0, sigma, image.shape) + 0.01 * random.random(), gt
noise.flips = "d4"

def same(image, gt, rng): return image, gt
same.flips = "d4"

def black(image, gt, rng): return 0 * image, 0 * gt
def lone(image, gt, rng): return image
def in_bytes(image, gt, rng): return 255 * image, 255 * gt
def turning(image, gt, rng): return image, gt
turning.flips = "round"
"""
FILM = "--set model.network.guidance=a/mine.py:Film"
ALL_PARTS = (
    f"{FILM} --set model.network.guidance.args.layer=1 "
    "--set model.refiner=b/mine.py:Refiner --set model.refiner.args.width=5 "
    "--set stages.second.trains=both "
    "--set loss.b/mine.py:power=0.5 --set loss.b/mine.py:power.args.exponent=3 "
    "--set data.augment=b/mine.py:noise --set data.augment.args.sigma=0.02"
)


@pytest.fixture(autouse=True)
def _code(_isolated):
    """Two files of one name, as two repositories have."""
    for folder, text in (("a", GUIDANCE), ("b", OTHERS)):
        Path(folder).mkdir()
        Path(folder, "mine.py").write_text(text)


def test_own_parts_train_resume_run_and_are_released(candle, monkeypatch):
    candle(f"{TRAIN} -o whole {ALL_PARTS}")
    with monkeypatch.context() as patch:
        stop_after(patch, 3)
        candle(f"{TRAIN} -o run {ALL_PARTS}", code=1)
    for folder in "ab":
        shutil.rmtree(folder)
    assert "--code run/code" in candle("train data -o run --resume", code=1).err
    candle("train data -o run --resume --code run/code --device cpu --workers 1")
    torch.testing.assert_close(last("run").weights, last("whole").weights, atol=0, rtol=0)
    assert last("run").weights["refiner.down.bias"].shape == (5,)
    assert last("run").config.refiner.size_multiple == 4
    assert column("run", "loss/power")

    infer = "infer data/input/0_0.png -o out --weights run/last.safetensors"
    assert "--code" in candle(infer, code=1).err
    candle(f"{infer} --code run/code")
    assert "exactly" in candle("release out -o release").out
    sheet = Path("release/factsheet.md").read_text(encoding="utf-8")
    for words in ("Film (layer 1)", "Refiner (width 5)", "noise (sigma 0.02)", "exponent 3"):
        assert words in sheet


def test_edited_guidance_is_refused_unless_it_starts_anew(candle):
    candle(f"{TRAIN} -o run {FILM}")
    Path("a/mine.py").write_text(GUIDANCE.replace("1 + priors", "2 + priors"))
    assert "changed" in candle("info run/last.safetensors --code a", code=1).err
    again = "train data -o again --init run/last.safetensors --code a --set stages.0.steps=1"
    assert "changed" in candle(again, code=1).err
    candle(f"{again} --fresh guidance")


@pytest.mark.parametrize(
    "own",
    [
        "model.network.guidance=a/mine.py:SameDog",
        "model.network=a/mine.py:SameNetwork",
        "data.augment=b/mine.py:same",
    ],
)
def test_a_copy_of_a_built_in_part_trains_to_the_same_weights(candle, own):
    # An augmentation draws its seed before the crops, so here each image is one crop.
    flags = "--set model.network.aligned=true" * ("guidance" in own)
    if "augment" in own:
        Path("b/mine.py").write_text(OTHERS + "same.flips = 'none'")
        flags = "--set model.working_size=[32,32] --set stages.*.crop=32 --set data.augment=none"
    candle(f"{TRAIN} -o ours {flags}")
    candle(f"{TRAIN} -o theirs {flags} --set {own}")
    torch.testing.assert_close(last("theirs").weights, last("ours").weights, atol=1e-4, rtol=0)


def test_a_name_a_table_and_overrides_give_one_recipe():
    Path("table.toml").write_text(
        'extends = "tiny.toml"\nname = "tiny"\n'
        'data.augment = { kind = "mirror" }\n'
        "loss.charbonnier = { weight = 2, args = { epsilon = 0.1 } }\n"
        'model.refiner = { kind = "nafnet", args = { width = 4 } }\n'
        '[model.network]\nargs = { stride = 2, guidance = { kind = "query" } }\n'
    )
    overrides = [
        "data.augment=mirror",
        "loss.charbonnier.args.epsilon=0.1",
        "loss.charbonnier=2",
        "model.refiner.width=4",
        "model.refiner=nafnet",
        "model.network.args.stride=2",
        "model.network.guidance=query",
    ]
    recipe = load_recipe("table.toml")
    assert recipe.document() == load_recipe("tiny.toml", overrides).document()
    assert (recipe.model.refiner.width, recipe.model.network.stride) == (4, 2)
    assert recipe.document()["model"]["network"]["guidance"] == "query"
    assert load_recipe("table.toml", ["model.network.stride=4"]).model.network.stride == 4


def test_guidance_says_whether_it_needs_the_encoder(candle):
    line = f"{TRAIN} -o run --dry-run --json --set model.network.guidance=a/mine.py:"
    assert candle(f"{line}Film").json["encoder"] == "test_vit"
    assert candle(f"{line}Blind").json["encoder"] is None


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("model.network.guidance=film", "film is not dog, query"),
        ("model.network.guidance=a/mine.py:Plain", "mine.py:Plain must be a subclass of"),
        ("model.network.guidance=a/mine.py:OnlyForward", "mine.py:OnlyForward would change noth"),
        ("model.network.guidance=a/mine.py:Narrow", "mine.py returned (1, 1, 64, 64), and must"),
        ("model.network.guidance=a/mine.py:Silent", "mine.py returned NoneType, and must"),
        ("model.network.guidance=a/mine.py:Wider", "the shape (1, 3, 64, 64)"),
        ("model.network.guidance=a/mine.py:Unsteered", "mine.py:Unsteered defines guides"),
        ("model.network.guidance=a/mine.py:OneGuide", "mine.py must return a list of 4"),
        ("model.network.guidance=a/mine.py:Raising", "mine.py, line 47"),
        ("model.network.guidance={kind='a/mine.py:Film',args={size=1}}", "cannot build a/mine.py"),
        (f"stages.0.guided=false {FILM}", "guided=false"),
        ("stages.0.guided=false --set model.network.guidance=query", "guided=false"),
        ("model.refiner=b/mine.py:Grey", "mine.py:Grey returned (1, 1, 64, 64)"),
        ("model.refiner=densesr", "nafnet or FILE.py:NAME"),
        ("data.augment=b/mine.py:lone", "mine.py:lone must return the input and the ground"),
        ("data.augment=b/mine.py:in_bytes", "floats from 0 to 1"),
        ("data.augment=b/mine.py:turning", "mine.py:turning must be one of d4"),
        ("data.augment=b/mine.py:power", "augmentation b/mine.py:power failed"),
        ("data.augment={kind='d4',args={often=1}}", "d4 takes no args"),
        ("data.augment=b/mine.py:noise --set model.network.guidance=normals", "keeps_positions"),
        ("data.augment={kind='b/mine.py:system',args={command='x'}}", "nor a function defined"),
        ("loss.b/mine.py:power=1", "exponent"),
        ("loss.l1.args.margin=1", "the loss term l1 failed"),
    ],
)
def test_a_part_that_breaks_its_contract_is_named_before_the_run_begins(candle, setting, expected):
    assert expected in " ".join(candle(f"{TRAIN} -o run --set {setting}", code=1).err.split())
    assert not Path("run/recipe.json").exists()


def test_an_augmentation_changes_what_is_trained_on_and_not_the_validation(candle):
    flags = "--set data.augment=b/mine.py:black --set loss.ssim=0 --set stages.*.lr=1e-9 --json"
    plain = candle(f"{TRAIN} -o plain --json").json["last"]
    black = candle(f"{TRAIN} -o black --set model.network.head=gain {flags}").json["last"]
    assert black["loss"] < 1e-4 < plain["loss"]
    assert black["input_psnr"] == plain["input_psnr"]


def test_an_augmentation_survives_the_way_to_a_spawned_process():
    here = Augmentation(AugmentPart(kind="b/mine.py:noise", args={"sigma": 0.1}))
    there = pickle.loads(pickle.dumps(here))
    one, other = (each.change(photo(), photo(), np.random.default_rng(0)) for each in (here, there))
    np.testing.assert_array_equal(one, other)
    assert (one[0] - to_float(photo())).std() == pytest.approx(0.1, abs=0.01)


def test_evaluate_shows_own_guidance_beside_a_built_in_one(candle):
    candle(f"{TRAIN} -o dog")
    candle(f"{TRAIN} -o film {FILM}")
    rows = candle("evaluate dog film --data data --code a --metrics psnr --json").json["rows"]
    shown = {row["recipe"]["model.network.guidance"] for row in rows}
    assert shown == {"dog", "a/mine.py:Film"}


def test_the_public_blocks_build_and_keep_their_shapes():
    nn, features = candle_cli.nn, torch.rand(2, 8, 16, 16)
    tokens, image = [torch.rand(2, 12, 3, 3)] * 4, torch.rand(2, 3, 32, 32)
    for block in (nn.BFACG(8), nn.SFFB(8), nn.TransformerBlock(8, heads=2)):
        assert block(features).shape == features.shape
    chosen = nn.PSF(12, 8)(features, tokens)
    assert chosen.shape == (2, 8, 3, 3)
    torch.testing.assert_close(nn.DRFB(8)(features, chosen), features)

    sizes = {"widths": [8, 8, 8, 8], "blocks": [1, 1, 1, 1], "prompt_channels": []}
    networks = (
        nn.CANDLE(12, guidance=nn.DOG, **sizes),
        nn.DenseSR(12, width=4, window=4, geometry="none"),
    )
    for network in networks:
        assert network(image, nn.Priors(tokens)).shape == image.shape
    torch.testing.assert_close(nn.NAFNet(width=4)(image), image)
    with pytest.raises(CandleError, match="token_width"):
        nn.CANDLE(**sizes)
