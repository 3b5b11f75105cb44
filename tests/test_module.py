"""`candle_cli.module`, and the examples that use it."""

import ast
import runpy
import shutil
import struct
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import candle_cli
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.arrays import to_float
from candle_cli.storage.records import TrainingRecord
from tests.random_networks import write_depth_model, write_third_party_network
from tests.runs import TRAIN, column, last, stop_after
from tests.support import ROOT, TINY_DENSESR, TINY_REFINER, photo, stir, tiny_config

EXAMPLES = ROOT / "examples"


def photos(size):
    images = np.stack([to_float(photo(seed, size)) for seed in (0, 1)])
    return torch.from_numpy(images).permute(0, 3, 1, 2)


def write(name, config, **record):
    model = stir(config.build(config.load_encoder()), 0.01)
    Checkpoint(config, model.state_dict(), TrainingRecord(**record)).write(Path(name))
    return name


@pytest.mark.parametrize("size", [(48, 32), (21, 37), (131, 70)])
@pytest.mark.parametrize("kind", ["candle", "refined", "shifted", "densesr", "spandrel"])
def test_a_module_gives_the_result_of_infer_at_any_size(kind, size):
    assets = {}
    if kind == "spandrel":
        write_third_party_network(name := Path("theirs.pth"))
    elif kind == "densesr" and size[0] > 48:  # The depth model rounds its input to 8 bits.
        name = write("net.safetensors", tiny_config(**TINY_DENSESR, geometry="none"))
    elif kind == "densesr":
        name = write("net.safetensors", tiny_config(**TINY_DENSESR))
        write_depth_model(Path("depth"))
        assets = {"depth_model": "depth"}
    elif kind == "shifted":
        name = write("net.safetensors", tiny_config().model_copy(update={"tta": "shifts"}))
    else:
        name = write("net.safetensors", tiny_config(TINY_REFINER if kind == "refined" else None))
    images = photos(size)
    restored = candle_cli.module(name, **assets)(images)
    assert restored.is_contiguous()
    expected = candle_cli.load(name, device="cpu", **assets)(images)
    torch.testing.assert_close(restored.clamp(0, 1), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("size", [(24, 16), (70, 50)])
def test_gradients_reach_the_weights_and_the_image_also_through_the_encoder(size):
    config = tiny_config(aligned=True, guidance="concat")
    model = candle_cli.module(write("net.safetensors", config))
    image, direction = photos(size).requires_grad_(), torch.randn(2, 3, *size[::-1])
    probe = torch.randn_like(image)
    (model(image) * probe).sum().backward()
    assert all(weight.grad is not None for weight in model.backbone.parameters())
    assert all(weight.grad is None for weight in model.dino.parameters())
    with torch.no_grad():
        ahead, behind = (model(image + step * direction) for step in (3e-4, -3e-4))
    measured = ((ahead - behind) * probe).sum() / 6e-4
    assert float((image.grad * direction).sum()) == pytest.approx(float(measured), rel=0.02)
    assert model.dino(image)[0].requires_grad


def test_a_module_is_exported_with_any_batch_size():
    weights = write("net.safetensors", tiny_config(head="gain", aligned=True))
    model, images = candle_cli.module(weights), photos((70, 50)).contiguous()
    program = torch.export.export(model, (images,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
    more = torch.cat([images, images.flip(3)])
    torch.testing.assert_close(program.module()(more), model(more))


def test_a_module_refuses_what_is_no_batch_of_images(weights):
    for wrong in (torch.rand(3, 8, 8), torch.zeros(1, 3, 8, 8, dtype=torch.uint8)):
        with pytest.raises(candle_cli.CandleError, match="B×3×H×W floats"):
            candle_cli.module(weights)(wrong)


def test_the_onnx_example_exports_the_same_result(monkeypatch):
    import onnxruntime

    name = write("net.safetensors", tiny_config(TINY_REFINER, head="gain", aligned=True))
    monkeypatch.setattr(sys, "argv", ["export_onnx.py", name, "net.onnx", "70", "50"])
    runpy.run_path(str(EXAMPLES / "export_onnx.py"))
    image = photos((70, 50))[:1]
    (restored,) = onnxruntime.InferenceSession("net.onnx").run(None, {"image": image.numpy()})
    np.testing.assert_allclose(restored, candle_cli.load(name, device="cpu")(image), atol=1e-3)


def test_a_cascade_trains_both_members_and_then_needs_neither_file(candle, data, monkeypatch):
    shutil.copy(EXAMPLES / "cascade.py", ".")
    for folder, is_extra in (("a", True), ("b", False)):
        write(f"{folder}/best.safetensors", tiny_config(), extra_data=is_extra)
    first, second = (candle_cli.module(f"{folder}/best.safetensors") for folder in "ab")
    args = "args={first='a/best.safetensors',second='b/best.safetensors'}"
    line = f"{TRAIN} --set model.network={{kind='cascade.py:Cascade',{args}}} --set ema=0.5"
    candle(f"{line} -o still --set stages.*.lr=1e-30")
    candle(f"{line} -o whole")
    with monkeypatch.context() as patch:
        stop_after(patch, 3)
        candle(f"{line} -o run", code=1)
    for folder in "ab":
        shutil.rmtree(folder)
    candle(f"{line} -o run --resume")

    images = photos((48, 32))
    still = candle_cli.module("still/last.safetensors", code="cascade.py")
    torch.testing.assert_close(still(images), second(first(images).clamp(0, 1)))
    trained, start = last("run"), last("still").weights
    torch.testing.assert_close(trained.weights, last("whole").weights, atol=0, rtol=0)
    moved = {
        tuple(k.split(".")[1:3]) for k, v in trained.weights.items() if not v.allclose(start[k])
    }
    assert moved == {("first", "backbone"), ("second", "backbone")}
    assert trained.training.extra_data is True
    assert trained.training.teachers == ("a/best.safetensors", "b/best.safetensors")

    candle("infer data/input/0_0.png -o out --weights run/last.safetensors --code cascade.py")
    assert "exactly" in candle("release out -o release").out
    count = 2 * sum(weight.numel() for weight in first.backbone.parameters())
    assert f"| {count:,}, without frozen" in Path("release/factsheet.md").read_text("utf-8")


def test_a_member_whose_weights_are_not_saved_is_read_from_its_file(candle, data, weights):
    Path("mine.py").write_text(
        "import torch, candle_cli\n"
        "class Net(torch.nn.Conv2d):\n"
        "    def __init__(self):\n"
        "        super().__init__(3, 3, 1)\n"
        "        self.hidden = [candle_cli.module('tiny.safetensors')]\n"
        "    def forward(self, image):\n"
        "        return self.hidden[0](image) + 0 * super().forward(image)\n"
    )
    candle(f"{TRAIN} -o run --set model.network=mine.py:Net")
    images, trained = photos((48, 32)), candle_cli.module("run/last.safetensors", code="mine.py")
    torch.testing.assert_close(trained(images), candle_cli.module(weights)(images))


def test_a_student_learns_from_the_teacher_and_inherits_its_record(candle, data):
    shutil.copy(EXAMPLES / "distil.py", ".")
    # Downloads of weights lie in such a folder, beside those of encoders.
    teacher = write(".cache/teacher.safetensors", tiny_config(), extra_data=True)
    only = f"loss={{l1=0,ssim=0,'distil.py:Teacher'={{args={{weights='{teacher}'}}}}}}"
    candle(f"{TRAIN} -o run --set {only} --set stages.second.steps=30")
    losses = list(map(float, column("run", "loss/Teacher")))
    assert sum(losses[-4:]) < 0.7 * sum(losses[:4])  # One batch alone is too noisy.
    assert last("run").training.extra_data is True


def test_the_guidance_example_starts_as_no_guidance_and_then_learns(candle, data, weights):
    stored = Checkpoint.read(weights)
    unguided = {key: value for key, value in stored.weights.items() if ".guidance." not in key}
    replace(stored, config=tiny_config(guidance="none"), weights=unguided).write(Path("none.st"))
    mixed = f"--set model.network.guidance={EXAMPLES}/pixel_mix.py:PixelMix --fresh guidance"
    starts = [
        candle(f"{TRAIN} --json -o {name} --init", *start.split()).json["before"]["psnr"]
        for name, start in (
            ("mixed", f"{weights} {mixed}"),
            ("none", "none.st --set model.network.guidance=none"),
        )
    ]
    assert starts[0] == pytest.approx(starts[1])
    assert last("mixed").weights["backbone.guidance.add.0.weight"].any()


@pytest.mark.parametrize(
    "file", [*sorted(EXAMPLES.glob("*.py")), ROOT / "experiments/longer.py"], ids=lambda f: f.name
)
def test_an_example_uses_only_public_names(file):
    public = {"candle_cli": candle_cli.__all__, "candle_cli.nn": candle_cli.nn.__all__}
    used = []
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("candle_cli"):
            used += [(node.module, alias.name) for alias in node.names]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) in public:
            used.append((ast.unparse(node.value), node.attr))
    assert used
    assert all(name in public.get(module, ()) for module, name in used)


def test_a_member_is_replaced_only_with_fresh_and_its_folder_is_not_stored(candle, data):
    shutil.copy(EXAMPLES / "cascade.py", ".")
    for seed, name in enumerate("ab"):
        write(f"{name}.safetensors", tiny_config())
        with Path(f"{name}.safetensors").open("r+b") as file:  # This changes the last weight.
            file.seek(-4, 2)
            file.write(struct.pack("<f", seed))
    a, b = (Path(f"{name}.safetensors").absolute().as_posix() for name in "ab")
    network = f"model.network={{kind='cascade.py:Cascade',args={{first='{a}',second='{a}'}}}}"
    candle(f"{TRAIN} -o start --set {network}")
    assert a.encode() not in Path("start/last.safetensors").read_bytes()
    line = "train data --init start/last.safetensors --code cascade.py --set stages.0.steps=1"
    other = f"{line} -o run --set model.network.args.first={b}"
    assert "--fresh" in candle(other, code=1).err
    candle(f"{other} --fresh first")
    assert len({member.sha256 for member in last("run").config.members}) == 2
    Path(a).unlink()
    candle(f"{line} -o refined --set model.refiner=nafnet")
