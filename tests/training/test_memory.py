"""Fitting a run to its device."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from torch.profiler import profile

from candle_cli.errors import CandleError
from candle_cli.imaging.tensors import CPU
from candle_cli.runtime import devices, parallel
from candle_cli.training.memory import MemoryEstimator, probe_plans, random_batch
from candle_cli.training.trainer import Trainer
from tests.runs import REFINE, TRAIN, tiny_trainer
from tests.support import write_pairs

pytestmark = pytest.mark.usefixtures("data")

LARGE = "--set model.working_size=[512,512] --set stages.second.crop=512 --set stages.*.batch=4"


@pytest.mark.parametrize(
    "network",
    [
        "model.network.guidance=none",
        "model.network={kind='nafnet',width=8,encoders=[3],middle=1,decoders=[3]}",
        "model.network={kind='densesr',width=4,window=4,blocks=1,geometry='none'}",
    ],
)
def test_the_estimate_is_the_allocators_peak_and_checkpointing_lowers_it(network):
    trainer = tiny_trainer(network, "model.working_size=[64,64]", "stages.second.crop=64")
    stage, peaks = trainer.stage, []
    estimator = MemoryEstimator(trainer.recipe, trainer.model, "fp32")

    def forward_and_backward():
        batch = random_batch(trainer.recipe, stage.crop, 1, CPU)
        trainer.loss(trainer.predict(trainer.model, batch), batch.gt)[0].backward()

    for checkpointing in (False, True):
        trainer.start_stage(stage, checkpointing)
        forward_and_backward()  # Allocates the gradients.
        with profile(profile_memory=True) as profiler:
            forward_and_backward()
        events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
        sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
        peaks.append(int(torch.tensor(sizes).cumsum(0).max()))
        estimate = estimator.training_peak(stage, checkpointing, False)
        assert estimate == pytest.approx(peaks[-1], rel=0.15)
    assert peaks[1] < 0.8 * peaks[0]


def test_a_smaller_gpu_gets_a_smaller_micro_batch_and_then_checkpointing(candle):
    def second_stage(memory, flags=""):
        plan = candle(f"{TRAIN} -o run {LARGE} {flags} --dry-run --memory {memory} --json").json
        assert (plan["steps"], plan["hours"]) == (6, None)
        assert plan["stages"][1]["gigabytes"] <= memory
        return plan["stages"][1]

    roomy = second_stage(80)
    assert (roomy["batch"], roomy["micro_batch"], roomy["checkpoint_activations"]) == (4, 4, False)
    one = second_stage(80, "--set stages.second.accumulate=4")["gigabytes"]
    tight = second_stage(one - 0.02)
    assert (tight["micro_batch"], tight["checkpoint_activations"]) == (1, True)
    assert "stage first needs" in candle(f"{TRAIN} -o run {LARGE} --dry-run --memory 1", code=1).err
    assert not Path("run").exists()


def test_a_dry_run_on_a_real_device_gives_hours_and_finds_mistakes(candle, offline):
    plan = candle(f"{TRAIN} -o run --dry-run --json").json
    assert plan["hours"] == pytest.approx(sum(stage["hours"] for stage in plan["stages"]))
    absent = f"{TRAIN} -o run --dry-run --set model.encoder.name=test_vit2"
    assert "cannot download" in candle(absent, code=1).err
    assert "cannot download" in candle(f"{absent} --memory 16 --json").json["problems"][0]
    assert candle(f"{absent} --set ema=0.9 --memory 16 --json").json["problems"]


def test_the_probe_takes_the_fastest_plan_that_fits_with_a_margin(monkeypatch):
    trainer, predict, used = tiny_trainer("stages.*.batch=4"), Trainer.predict, []

    def on_a_small_gpu(self, model, batch):
        used.append(batch.input.numel() * 10**6)
        if used[-1] > room:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
        return predict(self, model, batch)

    monkeypatch.setattr(Trainer, "predict", on_a_small_gpu)
    monkeypatch.setattr("candle_cli.training.memory.free_memory", lambda _: room)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 0)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: used[-1])
    sample = 3 * 32 * 32 * 10**6  # Of the second stage. The first stage's are a quarter of it.
    for samples, expected in ((2.5, [4, 2]), (2.05, [4, 1])):
        room = samples * sample
        assert [plan.micro_batch for plan in probe_plans(trainer)] == expected
    room = 0.9 * sample
    with pytest.raises(CandleError, match=r"(?s)stage second ran out of memory.*cublasCreate"):
        probe_plans(trainer)


@pytest.mark.parametrize(
    ("driver_starts", "capability", "message"),
    [
        (True, (8, 9), None),
        (True, (13, 0), None),
        (False, (8, 9), "Update the driver"),
        (True, (7, 0), r"sm_70\).\nInstall a torch for an older CUDA"),
    ],
)
def test_a_gpu_that_this_torch_cannot_use_gets_a_remedy(
    monkeypatch, driver_starts, capability, message
):
    answers = {
        "device_count": 1,
        "is_available": driver_starts,
        "get_device_capability": capability,
        "get_device_name": "a GPU",
        "get_arch_list": ["sm_75", "sm_80", "sm_86", "sm_120", "compute_120"],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    if message is None:
        assert devices.choose_device() == torch.device("cuda:0")
    else:
        with pytest.raises(CandleError, match=message):
            devices.choose_device()


@pytest.mark.parametrize(("quota", "cores"), [("250000 100000", 3), ("max 100000", 64)])
def test_a_containers_cpu_quota_limits_the_cores(monkeypatch, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(parallel, "CGROUP", Path())
    Path("cpu.max").write_text(f"{quota}\n")
    assert parallel.core_count() == cores


@pytest.mark.parametrize("flags", ["", "--dry-run"])
def test_a_validation_that_will_not_fit_is_refused_before_step_1(candle, monkeypatch, flags):
    evaluate = Trainer.evaluate

    def overflow_with_the_refiner(trainer, batch):
        if trainer.use_refiner:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return evaluate(trainer, batch)

    monkeypatch.setattr(Trainer, "evaluate", overflow_with_the_refiner)
    error = candle(f"{TRAIN} -o run {REFINE} {flags}", code=1).err
    assert "48×32 image" in error
    assert "model.working_size" in error
    assert not Path("run/recipe.json").exists()


def test_at_native_size_the_largest_validation_image_is_tried(candle, monkeypatch):
    write_pairs("sizes/train", 2)
    for scene, size in enumerate([(48, 32), (80, 64), (64, 48)], 2):
        write_pairs("sizes/val", 1, size=size, first=scene)
    monkeypatch.setattr(Trainer, "evaluate", Mock(side_effect=MemoryError))
    line = "train sizes -o run --recipe tiny.toml --set model.working_size=native"
    assert "80×64 image" in candle(line, code=1).err
