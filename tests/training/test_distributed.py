"""Several processes, on the CPU, in each way of starting them."""

import json
import multiprocessing
import shutil
import socket
import subprocess
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from candle_cli.errors import CandleError
from candle_cli.training.distributed import (
    FabricGroup,
    Topology,
    check_visible_gpus,
    cores_of_srun_task,
    find_topology,
)
from candle_cli.training.memory import random_batch
from candle_cli.training.state import read_saved_run
from candle_cli.training.trainer import Trainer
from tests.runs import REFINE, TRAIN, column, last, tiny_trainer
from tests.support import start, write_pairs

pytestmark = pytest.mark.usefixtures("data")

# An uneven batch, passes that differ between the processes, and a change of the trained part.
UNEVEN = f"{REFINE} --set stages.*.batch=3 --set stages.*.micro_batch=1 --json"
SRUN = {"SLURM_PROCID": 0, "SLURM_STEP_ID": 0, "SLURM_NTASKS": 4, "SLURM_NNODES": 1}
SBATCH = {"SLURM_PROCID": 0, "ENVIRONMENT": "BATCH", "SLURM_NTASKS": 4}


def finish(process):
    try:
        return process.communicate(timeout=600)
    finally:
        process.kill()


def srun(line):
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = SRUN | {
            "SLURM_NTASKS": 2,
            "SLURM_NODEID": 0,
            "MASTER_PORT": server.getsockname()[1],
        }
    return [start(line, **shared | {"SLURM_PROCID": n, "SLURM_LOCALID": n}) for n in range(2)]


def mean_gradients(run):
    (adam,) = read_saved_run(Path(run)).trainer["optimisers"]
    return torch.cat([each["exp_avg"].flatten() for _, each in sorted(adam["state"].items())])


def in_a_job_of_one_task(line):
    return [start(f"{line} --devices 2", **SRUN | {"SLURM_NTASKS": 1})]


@pytest.mark.parametrize(
    ("launch", "flags"),
    [(in_a_job_of_one_task, UNEVEN), (srun, f"{UNEVEN} --set stages.first.guided=false")],
    ids=["devices", "srun"],
)
def test_two_processes_equal_one_across_a_stage_boundary(candle, launch, flags):
    shutil.rmtree("data")
    write_pairs("data/train", 4)
    write_pairs("data/val", 3, first=4)
    processes = launch(f"{TRAIN} -o two {flags}")
    one = candle(f"{TRAIN} -o one {flags}").json
    outs, errors = zip(*map(finish, processes), strict=True)
    assert [process.returncode for process in processes] == [0] * len(processes), errors
    two = json.loads("".join(outs))
    assert "2 × cpu" in errors[0]
    assert "Warning" not in "".join(errors)
    assert column("two", "count") == ["3", "3"]
    for key in ("loss", "psnr", "input_psnr"):
        assert two["last"][key] == pytest.approx(one["last"][key], abs=0.01)
    torch.testing.assert_close(last("two").weights, last("one").weights, atol=2e-4, rtol=0)
    # Adam's update hides a wrong scale of the gradients. Its first moment is their running mean.
    gradients = [mean_gradients(run) for run in ("one", "two")]
    assert (gradients[1] - gradients[0]).norm() < 0.02 * gradients[0].norm()


@pytest.mark.parametrize("rank", [0, 1])
def test_an_exception_in_one_process_ends_the_other_and_the_loaders(rank):
    # As under NCCL, the other process waits for ever, and so does an exit handler of each.
    Path("fail.py").write_text(
        "import atexit, itertools, threading, torch\n"
        "from candle_cli.errors import CandleError\n"
        "calls = itertools.count()\n"
        "def term(restored, gt):\n"
        "    if next(calls) < 2:\n"
        "        return restored.mean()\n"
        "    atexit.register(threading.Event().wait)\n"
        f"    if torch.distributed.get_rank() == {rank}:\n"
        "        raise CandleError('this process has failed')\n"
        "    threading.Event().wait()\n"
    )
    process = start(f"{TRAIN} -o run --devices 2 --workers 1 --set loss.fail.py:term=1")
    _, errors = finish(process)  # Any process that lived on would hold the pipes open.
    assert process.returncode != 0
    assert "this process has failed" in errors


def test_an_exception_in_a_step_ends_the_loaders(candle, monkeypatch):
    def fail(*_):
        raise ZeroDivisionError

    monkeypatch.setattr(Trainer, "train_step", fail)
    with pytest.raises(ZeroDivisionError) as held:
        candle(f"{TRAIN} -o run --workers 2")
    assert held.traceback
    assert multiprocessing.active_children() == []


@pytest.mark.parametrize(
    ("variables", "devices", "nodes", "expected"),
    [
        ({}, 4, 1, Topology("candle", 4, 1)),
        (SBATCH, 4, 1, Topology("candle", 4, 1)),
        (SBATCH, 1, 1, Topology("candle", 1, 1)),
        (SRUN | {"SLURM_NTASKS": 1}, 4, 1, Topology("candle", 4, 1)),
        (SRUN | {"SLURM_STEP_ID": 4294967290}, 2, 1, Topology("candle", 2, 1)),
        (SRUN | {"SLURM_PTY_PORT": 4000}, 2, 1, Topology("candle", 2, 1)),
        (SRUN | {"SLURM_JOB_NAME": "bash"}, 1, 1, Topology("srun", 4, 1)),
        (SRUN, 1, 1, Topology("srun", 4, 1)),
        (SRUN, 4, 1, Topology("srun", 4, 1)),
        (SRUN | {"SLURM_NTASKS": 8, "SLURM_NNODES": 2}, 4, 2, Topology("srun", 4, 2)),
        (SRUN | {"LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 8}, 1, 1, Topology("torchrun", 2, 4)),
        (SRUN, 2, 1, "--ntasks-per-node 2"),
        (SRUN | {"SLURM_NTASKS": 2, "SLURM_NNODES": 2}, 4, 2, "--nodes 2 --ntasks-per-node 4"),
        (SRUN | {"SLURM_NNODES": 3}, 1, 1, "unevenly"),
        (SRUN | {"SLURM_NNODES": 2, "SLURM_STEP_TASKS_PER_NODE": "3,1"}, 1, 1, "unevenly"),
        (SBATCH, 4, 2, "srun --nodes 2"),
        ({"LOCAL_WORLD_SIZE": 2, "WORLD_SIZE": 2}, 4, 1, "--nproc-per-node 4"),
        ({"LOCAL_WORLD_SIZE": 1, "WORLD_SIZE": 1}, 4, 1, "--nproc-per-node 4"),
        ({"LOCAL_WORLD_SIZE": 1, "WORLD_SIZE": 1}, 1, 1, Topology("torchrun", 1, 1)),
    ],
)
def test_each_way_of_starting_is_understood_or_refused_with_a_command(
    monkeypatch, variables, devices, nodes, expected
):
    monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})
    if isinstance(expected, Topology):
        assert find_topology(devices, nodes) == expected
    else:
        with pytest.raises(CandleError, match=expected):
            find_topology(devices, nodes)


def test_a_gpu_for_each_task_is_refused_with_a_command():
    with pytest.raises(CandleError, match="--gpus-per-node 4"):
        check_visible_gpus(Topology("srun", 4, 1), visible=1)


@pytest.mark.skipif(not Path("/proc").is_dir(), reason="needs Linux")
def test_an_srun_typed_in_an_srun_shell_starts_tasks_and_not_shells(monkeypatch):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as task:
        for name, value in (SRUN | {"SLURM_PTY_PORT": 4000, "SLURM_TASK_PID": task.pid}).items():
            monkeypatch.setenv(name, str(value))
        assert find_topology(1, 1) == Topology("srun", 4, 1)


@pytest.mark.parametrize(("bound_to", "asked"), [(8, "8"), (8, ""), (64, "8")])
def test_a_task_of_srun_uses_all_of_its_own_cores(monkeypatch, bound_to, asked):
    monkeypatch.setattr("candle_cli.training.distributed.core_count", lambda: bound_to)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", asked)
    assert cores_of_srun_task() == 8


def test_processes_that_cannot_connect_are_told_what_to_set(candle, monkeypatch):
    def join_alone(*_):
        torch.distributed.ProcessGroupGloo(torch.distributed.HashStore(), 0, 1)

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "absent0")
    monkeypatch.setattr("candle_cli.training.distributed._launch_fabric", join_alone)
    assert "Set GLOO_SOCKET_IFNAME" in candle(f"{TRAIN} -o run --devices 2", code=1).err


def test_ddp_in_bf16_does_not_warn_about_strides(monkeypatch, request):
    trainer = tiny_trainer("precision=bf16")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    request.addfinalizer(torch.distributed.destroy_process_group)
    fabric = SimpleNamespace(device=trainer.device, world_size=1, global_rank=0)
    monkeypatch.setattr("candle_cli.training.distributed._launch_fabric", lambda *_: fabric)
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    trainer.ddp_model = torch.nn.parallel.DistributedDataParallel(trainer.model)
    with warnings.catch_warnings(record=True, action="always") as shown:
        FabricGroup([trainer.device], Topology("candle", 1, 1))
        batch = random_batch(trainer.recipe, 32, 1, trainer.device)
        trainer.train_step([batch], {"backbone": 1e-3}, 0)
    assert [str(warning.message) for warning in shown] == []
