"""Runs the commands of docs/entry.md, with small networks, on a simulated GPU."""

import io
import json
import multiprocessing
import os
import re
import shlex
import zipfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from copy import deepcopy
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.cli.app import run
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.writing import write_image
from candle_cli.metrics.fidelity import psnr
from candle_cli.runtime.seeds import seeded
from candle_cli.training.trainer import Trainer
from tests import pretend_cuda, random_networks
from tests.pretend_cuda import WRONG_DEVICE
from tests.support import ROOT, SET_REFINER, photo, tinted, write_photos

H100 = {"capability": (9, 0), "gibibytes": 80}
T4 = {"capability": (7, 5), "gibibytes": 15}
SIZE = (96, 64)

_SMALL_CANDLE = (
    "model.network={widths=[8,8,16,16],blocks=[1,1,1,1],heads=[1,1,2,2],refinement_blocks=0,"
    "prompt_channels=[],aligned=true}"
)
_SMALL_RUN = ["model.working_size=[48,32]", "model.tile=32"]
_SMALL_RUN += ["stages.*.crop=32", "stages.*.steps=1", "stages.*.batch=1"]
_SMALL_RECIPES = {
    "color": [
        _SMALL_CANDLE,
        SET_REFINER,
        f"model.encoder.name={random_networks.SMALL_DINOV3}",
        "model.encoder.layers=[1,2,3,4]",
        "stages.crop768.checkpoint_activations=true",
        "loss.lpips=0.1",
        "ema=0.9",
    ],
    "white": [_SMALL_CANDLE, "model.encoder.name=test_vit"],
    "densesr": [
        "model.network={kind='densesr',width=4,window=4}",
        "model.encoder.name=test_vit",
        "model.depth.model=depth-model",
        "stages.*.warmup_steps=0",
        "stages.*.steps=8",  # In fp16, the first steps overflow until the loss scale has fallen.
    ],
}


def made_small(command):
    """Add flags for one GPU, small networks and few steps. They override the manual's flags."""
    more = {
        "prepare": "--size 48x32",
        "synth": "--count 4",
        "train": "--devices 1",
        "evaluate": "--metrics psnr,lpips",
        "release": "--device cpu",  # The script runs in a new process, with no simulated GPU.
        "finetune": f"--steps 1 --top-k 1 --clip {random_networks.SMALL_CLIP}",
    }.get(command[0], "").split()
    if command[0] == "train":
        for setting in (*_SMALL_RUN, *_SMALL_RECIPES[command[command.index("--recipe") + 1]]):
            more += ["--set", setting]
    return [*command, *more]


def commands_under(heading):
    page = (ROOT / "docs/entry.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {heading}\n")[1].split("\n## ")[0].replace("\\\n", " ")
    return [shlex.split(line, comments=True)[1:] for line in re.findall("(?m)^candle .*", section)]


def _start(start_method):
    multiprocessing.set_start_method(start_method, force=True)  # For the loader's workers.
    pretend_cuda.install()


def _call(folder, environment, gpu, function, *arguments):
    os.chdir(folder)
    os.environ.update(environment)
    vars(pretend_cuda.card).update(gpu)
    return function(*arguments)


def _run_command(command):
    pretend_cuda.card.work.clear()
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = run(command)
    assert code == 0, err.getvalue()
    return SimpleNamespace(out=out.getvalue(), work=set(pretend_cuda.card.work))


@pytest.fixture(scope="module")
def on_gpu(tmp_path_factory):
    """`on_gpu(gpu, function, *arguments)` calls the function in a process that simulates CUDA."""
    if not pretend_cuda.IS_POSSIBLE:
        pytest.skip("this torch lacks the private parts that the simulated GPU uses")
    pytest.importorskip("transformers")
    pytest.importorskip("spandrel")
    metric_weights = tmp_path_factory.mktemp("gpu") / "metrics"
    spawn, usual = multiprocessing.get_context("spawn"), multiprocessing.get_start_method()
    with ProcessPoolExecutor(1, spawn, _start, (usual,)) as process:
        process.submit(int)  # The process starts while the weights are written.
        random_networks.write_metric_networks(metric_weights)
        environment = {"CANDLE_METRIC_WEIGHTS": str(metric_weights)}
        yield lambda *call: process.submit(_call, Path.cwd(), environment, *call).result()


def candle_on(on_gpu, gpu, line):
    return on_gpu(gpu, _run_command, line.split())


def follow(on_gpu, gpu, heading, tta="d4"):
    """Run a section's commands. Returns the operations that each command ran on the GPU."""
    work = {}
    for command in commands_under(heading):
        small = made_small([tta if word == "d4" else word for word in command])
        work.setdefault(command[0], set()).update(on_gpu(gpu, _run_command, small).work)
    return work


def convolutions(work):
    return {str(kind).removeprefix("torch.") for name, kind in work if name == "convolution"}


@pytest.fixture
def downloads():
    """Small imitations of CL3AN, Ambient6K and the challenge's test inputs."""
    for scene, split in enumerate(["Train"] * 3 + ["Validation"] * 2):
        gt = photo(scene, SIZE)
        write_image(Path(f"CL3AN/{split}/GT/{scene}_GT.png"), gt)
        write_image(Path(f"CL3AN/{split}/IN_CR/{scene}/{scene}_1_IN.png"), tinted(gt))
    for scene in range(16):
        gt = photo(100 + scene, SIZE)
        write_image(Path(f"Ambient6K/Train/{scene}_gt.png"), gt)
        write_image(Path(f"Ambient6K/Train/{scene}_in.png"), tinted(gt, (0.6, 0.6, 0.6)))
    write_photos("test-inputs", ["0000.png", "0001.png"], SIZE, tinted)


def check_the_zip():
    with zipfile.ZipFile("submissions/results.zip") as archive:
        assert sorted(archive.namelist()) == ["0000.png", "0001.png", "readme.txt"]
        assert "CPU[1] / GPU[0] : 0" in archive.read("readme.txt").decode()


@pytest.mark.usefixtures("downloads")
def test_the_colour_chain_runs_in_bf16(on_gpu):
    random_networks.write_encoder(random_networks.SMALL_DINOV3)
    random_networks.write_encoder(random_networks.SMALL_CLIP)
    work = follow(on_gpu, H100, "Colour track")
    for command in ("train", "finetune", "infer"):
        assert "bfloat16" in convolutions(work[command])
    assert ("convolution_backward", torch.bfloat16) in work["train"] & work["finetune"]
    check_the_zip()

    work = follow(on_gpu, H100, "The last week", tta="none")
    assert convolutions(work["evaluate"]) == {"bfloat16", "float32"}  # The models, and LPIPS.
    sheet = Path("release/factsheet.md").read_text()
    assert all(fact in sheet for fact in ("reproduced 0000.png", "| crop768 |", "| finetune |"))
    check_the_zip()


@pytest.mark.usefixtures("downloads")
def test_the_white_chain_runs_in_fp16_on_an_older_gpu(on_gpu):
    random_networks.write_depth_model("depth-model")
    work = follow(on_gpu, T4, "White track")
    for command in ("train", "ensemble"):
        assert convolutions(work[command]) == {"float16", "float32"}  # The encoder is in fp32.
    assert ("convolution_backward", torch.float16) in work["train"]
    assert any("unscale" in name for name, _ in work["train"])
    check_the_zip()


def test_lpips_and_fid_equal_the_cpus(on_gpu):
    write_photos("gt", ["a.png", "b.png"], SIZE)
    write_photos("in", ["a.png", "b.png"], SIZE, tinted)
    gpu, cpu = (
        candle_on(on_gpu, H100, f"score in gt --metrics lpips,fid --device {device} --json")
        for device in ("cuda:1", "cpu")
    )
    assert convolutions(gpu.work) == {"float32"}
    assert not cpu.work
    for metric in ("lpips", "fid"):
        assert json.loads(cpu.out)["mean"][metric] > 0
        assert json.loads(gpu.out)["mean"][metric] == pytest.approx(
            json.loads(cpu.out)["mean"][metric], rel=1e-3
        )


@pytest.mark.parametrize("model", ["tiny.safetensors", "nafnet.pth"])
@pytest.mark.usefixtures("weights")
def test_tiles_on_two_gpus_equal_the_cpus(on_gpu, model):
    random_networks.write_third_party_network("nafnet.pth")
    write_photos("in", ["a.png", "b.png"], (56, 36), tinted)
    infer = f"infer in --weights {model} --mode tiled --tile 32"
    work = candle_on(on_gpu, H100, f"{infer} -o gpu --devices 2").work
    assert ("bfloat16" in convolutions(work)) == (model == "tiny.safetensors")
    candle_on(on_gpu, H100, f"{infer} -o cpu --device cpu")
    for name in ("a.png", "b.png"):
        assert psnr(read_image(Path("gpu", name)), read_image(Path("cpu", name))) > 40


WITH_FFT = """
import torch
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.gain = torch.nn.Conv2d(3, 3, 1), torch.full((3, 1, 1), 0.1).cuda()

    def forward(self, image):
        spectrum = torch.fft.rfft2(self.mix(image))
        return image + self.gain * torch.fft.irfft2(spectrum, image.shape[2:])
"""


@pytest.mark.usefixtures("data")
def test_a_network_with_an_fft_and_its_own_gpu_tensor_runs_on_any_device(on_gpu, candle):
    Path("fft.py").write_text(WITH_FFT)
    torch.save(torch.nn.Conv2d(3, 3, 1).state_dict(prefix="mix."), "w.pth")
    candle_on(on_gpu, H100, "import w.pth -o fft.safetensors --network fft.py:Net")
    infer = "infer data/gt/0_0.png --weights fft.safetensors --code fft.py"
    candle(f"{infer} -o cpu.png --device cpu")
    assert convolutions(candle_on(on_gpu, H100, f"{infer} -o gpu.png --device cuda:1").work) == {
        "float32"
    }
    retried = candle_on(on_gpu, H100, f"{infer} -o half.png --precision bf16")
    assert convolutions(retried.work) == {"bfloat16", "float32"}
    for name in ("gpu.png", "half.png"):
        assert psnr(read_image(Path(name)), read_image(Path("cpu.png"))) > 60

    start = "--init fft.safetensors --code fft.py --set stages.continue.steps=1 --workers 0"
    candle_on(on_gpu, H100, f"train data -o run {start}")
    assert Checkpoint.read(Path("run/last.safetensors")).training.precision == "fp32"


def _with_a_module_left_on_the_cpu(kind, command):
    move = torch.nn.Module.to

    def to(module, *place, **options):
        return module if type(module).__name__ == kind else move(module, *place, **options)

    with mock.patch.object(torch.nn.Module, "to", to):
        _run_command(command.split())


@pytest.mark.parametrize(
    ("kind", "command"),
    [
        ("Model", "infer data/input -o out --weights tiny.safetensors"),
        ("Encoder", "train data -o run --recipe tiny.toml --set precision=fp32"),
        ("LPIPS", "score data/input data/gt --metrics lpips"),
    ],
)
@pytest.mark.usefixtures("data", "weights")
def test_a_network_left_on_the_cpu_fails_the_command(on_gpu, kind, command):
    with pytest.raises((RuntimeError, AssertionError), match=WRONG_DEVICE):
        on_gpu(H100, _with_a_module_left_on_the_cpu, kind, command)


def _evaluate(expression):
    tensors = {"cpu": "cpu", "gpu": "cuda", "other": "cuda:1"}
    names = {name: torch.ones(2, device=device) for name, device in tensors.items()}
    return str(eval(expression, {"torch": torch, "np": np, **names}).device)


@pytest.mark.parametrize(
    "expression",
    [
        "gpu + cpu",
        "gpu + other",
        "torch.cat([gpu, cpu])",
        "cpu.sum().add_(gpu.sum())",
        "cpu[gpu.long()]",
        "np.asarray(gpu)",
    ],
)
def test_the_simulated_gpu_refuses_what_cuda_refuses(on_gpu, expression):
    with pytest.raises((RuntimeError, TypeError), match=f"{WRONG_DEVICE}|to numpy"):
        on_gpu(H100, _evaluate, expression)


@pytest.mark.parametrize("expression", ["gpu * cpu.sum()", "gpu[cpu.long()]", "gpu.copy_(other)"])
def test_the_simulated_gpu_allows_what_cuda_allows(on_gpu, expression):
    assert on_gpu(H100, _evaluate, expression) == "cuda:0"


def _seeds_after_a_seeded_block():
    torch.manual_seed(5)
    with seeded(7, torch.device("cuda:1")):
        inside = [each.initial_seed() for each in torch.cuda.default_generators]
    return inside, [each.initial_seed() for each in torch.cuda.default_generators]


def test_seeding_one_gpu_leaves_every_gpus_generator_as_it_was(on_gpu):
    assert on_gpu(H100, _seeds_after_a_seeded_block) == ([5, 7], [5, 5])


def _gradients():
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.LayerNorm(6), torch.nn.Conv2d(4, 4, 3)
    network, image = torch.nn.Sequential(*layers), torch.rand(1, 3, 8, 8)
    moved = deepcopy(network).cuda()
    network(image).square().sum().backward()
    checkpointed = partial(torch.utils.checkpoint.checkpoint, moved, use_reentrant=False)
    with torch.autocast("cuda", torch.float16):
        types = [str(moved[:depth](image.cuda()).dtype) for depth in (1, 2)]
        checkpointed(image.cuda()).square().sum().backward()
    return types, *(model[0].weight.grad.cpu().numpy() for model in (moved, network))


def test_the_simulated_gpu_has_cudas_autocast_rules_and_the_cpus_gradients(on_gpu):
    types, gradient, expected = on_gpu(T4, _gradients)
    assert types == ["torch.float16", "torch.float32"]  # A CPU's LayerNorm would stay in half.
    np.testing.assert_allclose(gradient, expected, atol=0.01 * np.abs(expected).max())


def _train_and_watch(command):
    """Train, recording the TF32 and cuDNN settings, and the GPU-to-CPU syncs of each step."""
    seen, compute, run_step, waits = set(), pretend_cuda._compute, Trainer.train_step, []

    def watching(operator, args, kwargs):
        if operator.overloadpacket.__name__ in ("convolution_backward", "abs", "sgn"):
            settings = torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()
            seen.add((operator.overloadpacket.__name__, *settings))
        return compute(operator, args, kwargs)

    def counting(*arguments, **options):
        before = pretend_cuda.card.waits
        with mock.patch.object(pretend_cuda, "_compute", watching):
            outcome = run_step(*arguments, **options)
        waits.append(pretend_cuda.card.waits - before)
        return outcome

    with mock.patch.object(Trainer, "train_step", counting):
        return _run_command(command.split()), seen, waits


@pytest.mark.usefixtures("data", "weights")
def test_a_step_syncs_once_with_no_tf32_in_the_loss_and_validates_on_the_gpu(on_gpu, candle):
    line = "train data -o run --recipe tiny.toml --set precision=fp32 --workers 0 --json"
    run, seen, waits = on_gpu(H100, _train_and_watch, line)
    assert set(waits) == {1}
    assert seen == {
        ("convolution_backward", True, "high"),
        ("abs", False, "highest"),
        ("sgn", False, "highest"),
    }
    assert ("acos", torch.float64) in run.work
    on_cpu = candle(f"{line} --device cpu --overwrite")
    for key in ("psnr", "ssim", "colour"):
        found, expected = (json.loads(each.out)["last"][f"input_{key}"] for each in (run, on_cpu))
        assert found == pytest.approx(expected, abs=1e-4)
