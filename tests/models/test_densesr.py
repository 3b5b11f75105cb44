import csv
import zlib
from pathlib import Path

import numpy as np
import pytest
import torch

from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.checkpoints.published_densesr import is_densesr
from candle_cli.encoders.depth import geometry_from_depth
from candle_cli.imaging.reading import read_image
from candle_cli.models.densesr import Affinities
from candle_cli.models.model import Model
from candle_cli.models.priors import Priors
from tests.random_networks import write_depth_model
from tests.support import tiny_config, write_photos

TINY = "model.network={kind='densesr',width=4,window=4}"


def noise(name, shape):
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    return torch.from_numpy(values.astype(np.float32))


def made_up_weight(key, shape):
    if len(shape) > 1:
        return noise(key, shape) * 0.5 / np.sqrt(np.prod(shape[1:]))
    return noise(key, shape) * 0.1 + ("norm" in key and key.endswith("weight"))


def test_the_recipe_has_the_published_size(candle):
    assert candle("info densesr --json").json["parameters"] == 24_710_383


def upstream_checkpoint(reference, window):
    with (reference / "densesr/keys.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    shapes = {row["key"]: tuple(map(int, row["shape"].split(","))) for row in rows}
    for key, shape in shapes.items():
        if key.endswith("relative_position_bias_table"):
            shapes[key] = ((2 * window - 1) ** 2, shape[1])
    saved = {f"module.{key}": made_up_weight(key, shape) for key, shape in shapes.items()}
    torch.save({"epoch": 1, "state_dict": saved, "optimizer": {}}, "upstream.pth")
    return open_checkpoint("upstream.pth")


def test_upstream_weights_are_known_by_their_own_keys_and_get_their_own_resize():
    shared_with_uformer = {
        "input_proj.proj.0.weight": torch.zeros(32, 4, 3, 3),
        "conv.blocks.0.attn.relative_position_bias_table": torch.zeros(961, 16),
    }
    assert not is_densesr(shared_with_uformer)
    own = dict.fromkeys(["Conv.weight", "densefusion1.content_encoder2.weight"], torch.zeros(1))
    torch.save({"state_dict": shared_with_uformer | own}, "WSRD.pth")
    network = open_checkpoint("WSRD.pth").config.network
    assert (network.window, network.token_resize) == (16, "bilinear")


@torch.no_grad()
def test_upstream_weights_of_window_16_run_with_corners_aligned(reference, monkeypatch):
    checkpoint = upstream_checkpoint(reference, 16)
    model = Model(checkpoint.config.network.build(1024)).eval()
    model.load_state_dict(checkpoint.weights)
    maps = []
    monkeypatch.setattr(
        "candle_cli.models.densesr.Affinities",
        lambda tokens, geometry: maps.append(tokens) or Affinities(tokens, geometry),
    )
    ramp = torch.linspace(1, 2, 16).expand(1, 1024, 16, 16)
    image = noise("rgb", (1, 3, 128, 128)).sigmoid()
    restored = model(image, Priors([ramp] * 4, noise("geometry", (1, 6, 128, 128))))
    assert restored.isfinite().all()
    torch.testing.assert_close(maps[0][0, 0, 0], torch.linspace(1, 2, 32))


@torch.no_grad()
def test_an_upstream_checkpoint_gives_upstream_outputs(reference):
    checkpoint = upstream_checkpoint(reference, 8)
    assert checkpoint.config.depth.upstream_quirks
    assert not checkpoint.config.encoder.normalise
    # The expected outputs are from upstream's later code.
    network = checkpoint.config.network.model_copy(update={"token_resize": "nearest"})
    model = Model(network.build(1024)).eval()
    model.load_state_dict(checkpoint.weights)

    net, found = model.backbone, {}
    steps = {"Stem": net.stem, "B": net.bottleneck}
    for n in range(3):
        steps |= {f"E{n}": net.encoder[n], f"D{n}": net.decoder[n], f"F{n + 1}": net.fusion[n]}
    for name, step in steps.items():
        step.register_forward_hook(lambda *call, name=name: found.update({name: call[2][:, :4]}))
    shape = (1, 3, 128, 128)
    normals = torch.nn.functional.normalize(noise("normals", shape))
    priors = Priors(
        [noise(f"dino{n}", (1, 1024, 16, 16)) + 1 for n in range(4)],
        torch.cat([normals, noise("points", shape) * 0.2], 1),
    )
    found["output"] = model(noise("rgb", shape).sigmoid(), priors)
    expected = np.load(reference / "densesr/expected.npz")
    assert found.keys() == set(expected)
    for name, values in expected.items():
        np.testing.assert_allclose(found[name].reshape(values.shape), values, atol=1e-4, rtol=0)


def test_the_skewed_normals_are_for_upstream_weights_alone():
    wall = np.ones((8, 8), np.float32)
    np.testing.assert_allclose(geometry_from_depth(wall)[4, 4, :3], [0, 0, -1], atol=1e-5)
    skewed = geometry_from_depth(wall, upstream_quirks=True)[4, 4, :3]
    np.testing.assert_allclose(skewed, [0.707, 0.707, 0], atol=5e-3)
    assert not tiny_config().depth.upstream_quirks


@pytest.fixture
def depth_model():
    pytest.importorskip("transformers")
    write_depth_model("depth")


@pytest.mark.usefixtures("data", "depth_model")
def test_it_trains_and_infers_with_a_local_depth_model(candle):
    candle(f"train data -o run --recipe tiny.toml --set {TINY} --set model.depth.model=depth")
    write_photos("in", ["a.png"], (101, 67))
    candle("infer in -o out --weights run/last.safetensors --mode tiled --tta flips")
    assert read_image(Path("out/a.png")).shape == (67, 101, 3)


def test_depth_maps_need_no_model_and_missing_geometry_is_an_error(candle, data):
    (data / "depth").mkdir()
    for path in (data / "input").iterdir():
        np.save(data / "depth" / f"{path.stem}.npy", read_image(path)[..., 0])
    candle(f"train data -o run --recipe tiny.toml --set {TINY} --set model.depth.model=./absent")
    assert Checkpoint.read(Path("run/last.safetensors")).config.network.geometry == "depth"

    infer = "infer data/input -o out --weights run/last.safetensors"
    assert "--maps" in candle(infer, code=1).err
    assert len(candle(f"{infer} --maps data/depth --json").json["written"]) == 8
    (data / "depth/0_0.npy").unlink()
    assert "0_0.png" in candle(f"{infer} --maps data/depth", code=1).err
