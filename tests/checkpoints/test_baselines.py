"""The named baselines, on small repositories with their traits, against their authors' tests."""

import json
from functools import cache
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import candle_cli
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import Encoder, EncoderConfig
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import to_float
from candle_cli.imaging.flips import D4
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.tensors import to_image, to_tensor
from candle_cli.metrics.fidelity import psnr
from candle_cli.models.baselines import BASELINES
from candle_cli.models.procedure import Fewest, Sections, Sliding, Tiles
from tests.checkpoints.test_import import IMPORT, assert_restores_like, define, prefixed
from tests.runs import column
from tests.support import TINY_ENCODER, photo, stir, write_pairs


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


def test_promptnorm_gets_its_own_normal_maps_and_flips_them_rightly(candle):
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
    depth = torch.from_numpy(to_float(photo(1, (64, 32)))[..., 0]) * 9

    def their_map(depth):
        """Their script saves x, y, z with OpenCV, and their loader reads the file with Pillow."""
        down, across = torch.gradient(depth)
        return F.normalize(torch.stack([torch.ones_like(depth), -down, -across])[None]) / 2 + 0.5

    np.save("normals.npy", their_map(depth)[0].numpy())
    assert_restores_like(lambda image: network(image, their_map(depth)), "normals.npy")

    image = to_tensor(photo(size=(64, 32)))
    with torch.no_grad():
        results = [t.undo(network(t.apply(image), their_map(t.apply(depth)))) for t in D4]
    restore = candle_cli.load("ours.safetensors", code="repo", tta="d4")
    expected = to_image(torch.stack(results).mean(0).clamp(0, 1))
    np.testing.assert_allclose(restore(to_image(image), "normals.npy"), expected, atol=1e-5)

    np.save("normals.npy", their_map(depth)[0].flip(0).numpy())
    with pytest.raises(CandleError, match="hold z, y, x"):
        restore(to_image(image), "normals.npy")

    # Weights that an earlier release finetuned get the channels in the order of their files.
    as_version_3(network={"normals_order": "xyz"}, is_finetuned=True)
    assert_restores_like(lambda image: network(image, their_map(depth).flip(1)), "normals.npy")


def test_the_authors_candle_gets_stacked_tokens_and_keeps_its_refiner(candle):
    backbone = """
        class CANDLE(nn.Module):
            def __init__(self, dino_dim, query_dim, **switches):
                super().__init__()
                self.dino_to_query = nn.ModuleList([nn.Conv2d(dino_dim, query_dim, 1)])

            def forward(self, image, tokens):
                image = image[..., : image.shape[2] // 8 * 8, : image.shape[3] // 8 * 8]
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
    encoder = Encoder.load(EncoderConfig(name=TINY_ENCODER, tokens="last-normed"))
    coarse = define("repo/model.py", backbone)["CANDLE"](encoder.width, 3)
    refine = define("repo/refine_nafnet.py", refiner)["RefineNAFNet"](3)
    saved = prefixed("coarse.", coarse) | prefixed("refine.", refine)
    saved |= prefixed("lpips_loss.", nn.Linear(1, 1))
    torch.save({"state_dict": saved}, "theirs.pth")
    line = f"{IMPORT} --network authors-candle --root repo"
    assert "--encoder" in candle(line, code=1).err
    found = candle(f"{line} --encoder {TINY_ENCODER} --json").json
    assert sorted(found["files"]) == ["model.py", "refine_nafnet.py"]

    image = photo(size=(67, 35))
    large = np.array(PIL.Image.fromarray(image).resize((1024, 768), PIL.Image.Resampling.BICUBIC))
    with torch.no_grad():
        expected = refine(coarse(to_tensor(image), torch.stack(encoder(to_tensor(large)), 1)))
    restored = candle_cli.load("ours.safetensors", code="repo")(to_float(image))
    assert psnr(restored[:32, :64], to_image(expected)) > 60

    as_version_3(encoder={"tokens": "unit"}, network={"size_multiple": 8})
    np.testing.assert_array_equal(
        candle_cli.load("ours.safetensors", code="repo")(to_float(image)), restored
    )
    as_version_3(encoder={"tokens": "unit"}, is_finetuned=True)
    assert Checkpoint.read(Path("ours.safetensors")).config.encoder.tokens == "unit"


def as_version_3(*, is_finetuned=False, **changes):
    with safe_open("ours.safetensors", "pt") as file:
        header = json.loads(file.metadata()["candle"]) | {"format_version": 3}
    for key, change in changes.items():
        header["model"][key] = header["model"][key] | change if isinstance(change, dict) else change
    if is_finetuned:
        header["training"] |= {"imported_from": None, "steps": 1}
    weights = {key: value.clone() for key, value in load_file("ours.safetensors").items()}
    save_file(weights, "ours.safetensors", {"candle": json.dumps(header)})


GLOBAL = """
    class {name}(nn.Module):
        # Each pixel depends on all others, so any other size, padding or tile shows.
        def __init__(self, **options):
            super().__init__()
            self.mix = nn.Conv2d(3, 3, 3, padding=1)

        def forward(self, image):
            return image / 2 + self.mix(image - image.mean((2, 3), keepdim=True)) + 0.2
"""


def imported(candle, kind, path, name):
    network = define(f"repo/{path}", GLOBAL.format(name=name))[name]()
    torch.save({"params": network.state_dict()}, "theirs.pth")
    candle(f"{IMPORT} --network {kind} --root repo")
    return network.requires_grad_(False)


def test_rln2_reflects_its_padding_and_shrinks_a_large_image_with_lanczos(candle):
    network = imported(candle, "rln2", "basicsr/models/archs/cc83_arch.py", "CC83")

    def their_script(image):
        height, width = image.shape[2:]
        padded = F.pad(image, (0, -width % 32, 0, -height % 32), "reflect")
        return network(padded)[..., :height, :width]

    assert_restores_like(their_script, size=(70, 45))
    image = photo(size=(1800, 1200))
    small = cv2.resize(image, (1440, 1080), interpolation=cv2.INTER_LANCZOS4)
    theirs = to_image(their_script(to_tensor(small)).clamp(0, 1))
    expected = cv2.resize(theirs, (1800, 1200), interpolation=cv2.INTER_CUBIC)
    as_version_3(working_size="native")
    assert psnr(candle_cli.load("ours.safetensors", code="repo")(image), expected.clip(0, 1)) > 55


def test_finetuning_rln2_does_not_enlarge_small_images(candle, data):
    imported(candle, "rln2", "basicsr/models/archs/cc83_arch.py", "CC83")
    stage = "--set stages.continue.steps=1 --set stages.continue.crop=32"
    candle(f"train data -o run --init ours.safetensors --code repo {stage}")
    line = "evaluate ours.safetensors run/last.safetensors --code repo --data data --metrics psnr"
    scores = sorted(row["mean"]["psnr"] for row in candle(f"{line} --json").json["rows"])
    assert scores == pytest.approx(sorted(map(float, column("run", "psnr"))), abs=1e-3)


def test_hinet_averages_the_fewest_tiles_of_256_px_unless_told_otherwise(candle):
    network = imported(candle, "hinet", "basicsr/models/archs/hinet_arch.py", "HINet")

    def their_script(image):
        total, count = torch.zeros_like(image), torch.zeros_like(image)
        for top in (0, 45):
            for left in (0, 174, 347):
                place = ..., slice(top, top + 256), slice(left, left + 256)
                total[place] += network(image[place])
                count[place] += 1
        return total / count

    assert_restores_like(their_script, size=(603, 301))
    image = to_tensor(photo(size=(603, 301)))
    whole = candle_cli.load("ours.safetensors", code="repo", mode="whole")(image)
    torch.testing.assert_close(whole, network(image).clamp(0, 1))
    module = candle_cli.module("ours.safetensors", code="repo")
    torch.testing.assert_close(module(image), their_script(image))


def test_sfnet_pools_as_its_test_script_does_whatever_image_came_before(candle):
    source = """
        class Pool(nn.Module):
            base_size, kernel_size = 128, None

            def forward(self, x):
                self.kernel_size = self.kernel_size or [side // 2 for side in x.shape[2:]]
                return F.interpolate(F.avg_pool2d(x, tuple(self.kernel_size)), x.shape[2:])

        class SFNet(nn.Module):
            def __init__(self, mode):
                super().__init__()
                assert mode == ["test", "CSD"]
                self.mix, self.pool = nn.Conv2d(3, 3, 1), Pool()

            def forward(self, image):
                return [image[..., ::2, ::2], image + self.mix(self.pool(image))]
    """
    build = define("repo/Image_desnowing/models/SFNet.py", source)["SFNet"]
    network = build(["test", "CSD"])
    torch.save({"model": network.state_dict()}, "theirs.pth")
    candle(f"{IMPORT} --network sfnet --root repo/Image_desnowing")
    restore, image = (
        candle_cli.load("ours.safetensors", code="repo"),
        to_tensor(photo(size=(61, 35))),
    )
    restore(photo(size=(200, 100)))
    expected = network(F.pad(image, (0, 3, 0, 5), "reflect"))[1][..., :35, :61]
    torch.testing.assert_close(restore(image), expected.clamp(0, 1))


LIGHT = """
    class Fusion(nn.Module):
        def __init__(self, dim_dino):
            super().__init__()
            self.conv_dino = nn.Sequential(nn.SiLU(), nn.Conv2d(dim_dino, 3, 1))

        def forward(self, features):
            last, early, middle = features.chunk(3, 1)
            return self.conv_dino(3 * last - 2 * early + middle)

    class DINOLight_amp(nn.Module):
        def __init__(self, channels=32, dim_dino=768):
            super().__init__()
            self.conv_in, self.ff_mid = nn.Conv2d(3, channels, 1), Fusion(dim_dino)

        def forward(self, image, features):
            guide = F.interpolate(self.ff_mid(features), image.shape[2:])
            return image + guide * self.conv_in(image).mean((1, 2, 3), keepdim=True)

    class OmniLight(DINOLight_amp):
        def forward(self, image, features):
            return super().forward(image, features) + (image.mean() - image) / 4, 0
"""


@pytest.fixture
def twelve_blocks(monkeypatch):
    """DINOv2 with registers, but narrow."""
    build = pretrained.build_untrained
    narrow = {"embed_dim": 12, "num_heads": 1}
    monkeypatch.setattr(pretrained, "build_untrained", lambda name: build(name, **narrow))
    encoder = stir(pretrained.build_untrained("vit_base_patch14_reg4_dinov2"), 0.2).eval()
    save_file(encoder.state_dict(), "dino.safetensors")
    return encoder


@pytest.mark.parametrize(
    ("kind", "name"), [("dinolight", "DINOLight_amp"), ("omnilight", "OmniLight")]
)
@torch.no_grad()
def test_the_winners_of_2026_run_in_their_tiles_each_with_its_own_tokens(
    candle, twelve_blocks, kind, name
):
    network = stir(define(f"repo/model_{name}.py", LIGHT)[name](4, 12))
    torch.save({"network_state_dict": prefixed("module.", network)}, "theirs.pth")
    assert candle(f"{IMPORT} --network {kind} --root repo --json").json["working_size"] == [
        1920,
        1440,
    ]

    @cache
    def features(top, left):
        tile = pretrained.normalise(image[..., top : top + 448, left : left + 448], twelve_blocks)
        final, raw = twelve_blocks.forward_intermediates(tile, [1, 6])
        return torch.cat(
            [F.normalize(m) for m in (final[:, 5:].mT.unflatten(2, (32, 32)), *raw)], 1
        )

    image, ramp = to_tensor(photo(size=(501, 467))), torch.linspace(-6, 6, 224).sigmoid()
    weight = torch.outer(*[torch.cat([ramp, ramp.flip(0)])] * 2)
    corners = [(top, left) for top in (0, 19, 19, 19) for left in (0, 53, 53)]
    places = [(..., slice(top, top + 448), slice(left, left + 448)) for top, left in corners]
    results = network(
        torch.cat([image[at] for at in places]), torch.cat([features(*at) for at in corners])
    )
    total, weights = torch.zeros_like(image), torch.zeros_like(image)
    for place, result in zip(places, results[0] if kind == "omnilight" else results, strict=True):
        total[place] += result * weight
        weights[place] += weight
    restore = candle_cli.load("ours.safetensors", code="repo", encoder_weights="dino.safetensors")
    torch.testing.assert_close(restore(image), (total / weights).clamp(0, 1), atol=1e-5, rtol=0)


@pytest.mark.usefixtures("twelve_blocks")
def test_dinolight_is_validated_in_the_tiles_of_inference(candle):
    torch.save(
        stir(define("repo/model_DINOLight_amp.py", LIGHT)["DINOLight_amp"](4, 12)).state_dict(),
        "theirs.pth",
    )
    candle(f"{IMPORT} --network dinolight --root repo --working-size 512x448")
    for split, scene in (("train", 0), ("val", 1)):
        write_pairs(f"data/{split}", 1, size=(512, 448), first=scene)
    assets = "--code repo --encoder-weights dino.safetensors"
    one_step = "--set stages.continue.steps=1 --set stages.continue.batch=1"
    candle(f"train data -o run --init ours.safetensors {assets} {one_step}")
    ran = candle(f"infer data/val/input -o out --weights run/last.safetensors {assets}")
    assert "tiles of 448 px" in ran.out
    found = psnr(*(read_image(Path(folder, "1_0.png")) for folder in ("out", "data/val/gt")))
    assert found == pytest.approx(float(column("run", "psnr")[-1]), abs=1e-3)


@given(
    st.sampled_from(
        [(Fewest(16), 1), (Sliding(16, 11), 1), (Sliding(16, 5), 3), (Sections(20), 1)]
    ),
    st.integers(1, 90),
    st.integers(1, 90),
)
def test_the_authors_tiles_put_every_pixel_back_in_its_place(choice, width, height):
    (layout, batch), image = choice, torch.rand(2, 3, height, width)
    restored = Tiles(layout, layout, batch).restore(lambda tiles: 2 * tiles, image)
    torch.testing.assert_close(restored, 2 * image)


def test_mambairs_sections_have_margins_of_a_tenth():
    assert Sections(200).spans(401) == [(0, 147), (121, 281), (255, 402)]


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
