"""Training in several processes, one for each device. Lightning Fabric connects them.

The processes are started by candle itself (`--devices`), by torchrun, or by SLURM's srun. When one
fails, whatever started them ends the others. srun does so with `--kill-on-bad-exit`.
"""

import atexit
import gc
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from candle_cli.errors import CandleError, counted, first_line
from candle_cli.runtime.devices import available_devices, choose_device, choose_devices
from candle_cli.runtime.parallel import core_count

_SLURM_INTERACTIVE_STEP = "4294967290"
_HARMLESS_DDP_WARNINGS = (
    "Grad strides do not match bucket view strides",  # They differ only in dimensions of size 1.
    "The AccumulateGrad node's stream does not match",  # Fabric builds DDP on a side stream.
)


@dataclass(frozen=True)
class Topology:
    """What starts the processes, and how many there are."""

    launcher: Literal["candle", "torchrun", "srun"]
    per_node: int
    nodes: int

    @property
    def world_size(self) -> int:
        return self.per_node * self.nodes


@dataclass
class ProcessGroup:
    """A process that works alone. A dry run also uses it, to plan for a larger `world_size`."""

    device: torch.device
    world_size: int = 1
    per_node: int = 1
    rank: int = 0

    @property
    def is_main(self) -> bool:
        """Only the main process writes files and shows progress."""
        return self.rank == 0

    @property
    def cores(self) -> int:
        """The number of CPU cores for this process and its loader workers."""
        return max(1, core_count() // self.per_node)

    def wrap(self, model: nn.Module, find_unused_parameters: bool) -> nn.Module:
        """Wrap the model in DistributedDataParallel (DDP), if there are several processes."""
        return model

    def no_sync(self, wrapped: nn.Module, enabled: bool) -> AbstractContextManager[object]:
        """Skip the all-reduce of the gradients, while more micro-batches follow."""
        return nullcontext()

    def sum(self, values: Tensor) -> Tensor:
        """The sum over all processes."""
        return values

    def barrier(self) -> None:
        """Wait for all processes, with no time limit."""

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """Run the block in the main process first, so the others find its downloads and caches."""
        if not self.is_main:
            self.barrier()
        yield
        if self.is_main:
            self.barrier()


class FabricGroup(ProcessGroup):
    """One of several processes."""

    def __init__(self, devices: list[torch.device], topology: Topology) -> None:
        self._launcher = topology.launcher
        try:
            fabric = self._fabric = _launch_fabric(devices, topology)
            # Barriers use gloo, which can wait for hours and notices at once when a process dies.
            self._barrier_group: Any = dist.new_group(timeout=timedelta(days=365), backend="gloo")
        except RuntimeError as error:
            if "gloo" not in str(error).lower():
                raise
            raise CandleError(
                f"the processes cannot connect to each other: {first_line(error)}\n"
                "Set GLOO_SOCKET_IFNAME to the network interface that joins the nodes, such as ib0"
            ) from error
        super().__init__(fabric.device, fabric.world_size, topology.per_node, fabric.global_rank)
        if self.device.type == "cpu":
            torch.set_num_threads(self.cores)
        for message in _HARMLESS_DDP_WARNINGS:
            warnings.filterwarnings("ignore", message)

    @property
    def cores(self) -> int:
        return cores_of_srun_task() if self._launcher == "srun" else super().cores

    def wrap(self, model: nn.Module, find_unused_parameters: bool) -> nn.Module:
        gc.collect()  # The previous stage's wrapper keeps its hooks until it is collected.
        self._fabric.strategy._ddp_kwargs["find_unused_parameters"] = find_unused_parameters
        return self._fabric.setup_module(model, move_to_device=False)

    def no_sync(self, wrapped: nn.Module, enabled: bool) -> AbstractContextManager[object]:
        return self._fabric.no_backward_sync(wrapped, enabled)

    def sum(self, values: Tensor) -> Tensor:
        return self._fabric.all_reduce(values, reduce_op="sum")

    def barrier(self) -> None:
        dist.all_reduce(torch.zeros(1), group=self._barrier_group)

    def kill_children(self) -> None:
        """End the processes that this one started. Fabric only does so when one of them fails."""
        for process in self._fabric.strategy.launcher.procs:
            process.kill()


@contextmanager
def process_group(device: str, devices: int, nodes: int) -> Iterator[ProcessGroup]:
    """Start the other processes, or join the ones that a launcher has started."""
    topology = find_topology(devices, nodes)
    if topology.world_size == 1:
        yield ProcessGroup(choose_device(device))
        return
    if choose_device(device).type == "cuda":
        check_visible_gpus(topology, sum(name.startswith("cuda") for name in available_devices()))
    group = FabricGroup(choose_devices(device, topology.per_node), topology)
    try:
        yield group
        group.barrier()
    except BaseException as error:
        group.kill_children()
        atexit.register(_exit_at_once, 130 if isinstance(error, KeyboardInterrupt) else 1)
        raise
    dist.destroy_process_group()


def _exit_at_once(code: int) -> None:
    """End a failed process after its error has been reported, before the other exit handlers.

    Fabric's handler destroys the NCCL group. That would wait for ever for the other processes,
    which are in a collective.
    """
    try:
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        os._exit(code)


def _launch_fabric(devices: list[torch.device], topology: Topology) -> Any:
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import environments

    logging.getLogger("lightning_fabric").setLevel(logging.ERROR)
    if topology.launcher == "srun":  # Fabric needs these variables, and `srun -n` leaves some out.
        os.environ["SLURM_NTASKS_PER_NODE"] = str(topology.per_node)
        os.environ["SLURM_NNODES"] = str(topology.nodes)
        os.environ["SLURM_NTASKS"] = str(topology.world_size)
        if nodes := os.environ.get("SLURM_STEP_NODELIST"):
            os.environ["SLURM_NODELIST"] = nodes
    # Left to guess, Fabric takes every SLURM job for srun, and then starts no processes.
    environment = {
        "candle": environments.LightningEnvironment,
        "torchrun": environments.TorchElasticEnvironment,
        "srun": environments.SLURMEnvironment,
    }[topology.launcher]
    kind = devices[0].type
    with warnings.catch_warnings(action="ignore"):
        fabric = Fabric(
            accelerator=kind,
            devices=[device.index for device in devices] if kind == "cuda" else len(devices),
            num_nodes=topology.nodes,
            strategy="ddp",
            plugins=[environment()],
        )
        fabric.launch()
    return fabric


def find_topology(devices: int, nodes: int) -> Topology:
    """Under a launcher, its numbers are used. `devices` and `nodes` must then be 1 or match."""
    found = _torchrun_topology() or _srun_topology()
    if found is None:
        if nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
            raise CandleError(
                f"{nodes} nodes need a launcher that starts a process for each GPU:\n"
                f"{_srun_command(devices, nodes)}, or {_torchrun_command(devices, nodes)}"
            )
        return Topology("candle", devices, nodes)
    wanted = (devices if devices > 1 else found.per_node, nodes if nodes > 1 else found.nodes)
    if wanted != (found.per_node, found.nodes):
        command = _srun_command if found.launcher == "srun" else _torchrun_command
        raise CandleError(
            f"{found.launcher} started {found.per_node} on each of {counted(found.nodes, 'node')}, "
            "which is not one process for each device that you asked for.\n"
            f"Use {command(*wanted)}"
        )
    return found


def check_visible_gpus(topology: Topology, visible: int) -> None:
    if topology.launcher == "srun" and visible < topology.per_node:
        raise CandleError(
            f"each task sees {counted(visible, 'GPU')}, but must see all {topology.per_node} of "
            "its node. --gpus-per-task hides the others.\n"
            f"Use {_srun_command(topology.per_node, topology.nodes)}"
        )


def _torchrun_topology() -> Topology | None:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return None
    per_node, world_size = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    return Topology("torchrun", per_node, world_size // per_node)


def _srun_topology() -> Topology | None:
    """A batch script or an interactive shell also has SLURM's variables, but only one process."""
    get = os.environ.get
    step = get("SLURM_STEP_ID", get("SLURM_STEPID"))
    is_script = step is None and get("ENVIRONMENT") == "BATCH"
    is_shell = step == _SLURM_INTERACTIVE_STEP or _is_in_srun_shell()
    tasks = int(get("SLURM_STEP_NUM_TASKS") or get("SLURM_NTASKS") or 1)
    if get("SLURM_PROCID") is None or is_script or is_shell or tasks == 1:
        return None
    nodes = int(get("SLURM_STEP_NUM_NODES") or get("SLURM_NNODES") or 1)
    if tasks % nodes or "," in get("SLURM_STEP_TASKS_PER_NODE", ""):
        raise CandleError(
            f"srun spread {tasks} tasks unevenly over {nodes} nodes.\n"
            f"Use {_srun_command(math.ceil(tasks / nodes), nodes)}"
        )
    return Topology("srun", tasks // nodes, nodes)


def _is_in_srun_shell() -> bool:
    """Whether this command was typed in a shell that `srun --pty` started."""
    task = os.environ.get("SLURM_TASK_PID")
    if "SLURM_PTY_PORT" not in os.environ or task == str(os.getpid()):
        return False
    # The tasks of an srun that was typed in such a shell inherit the variable. Their standard
    # input is a pipe, and the shell's is a terminal.
    return not Path(f"/proc/{task}/fd/0").is_fifo()


def cores_of_srun_task() -> int:
    """srun has already bound each task to its own cores, unless the cluster binds none."""
    return min(core_count(), int(os.environ.get("SLURM_CPUS_PER_TASK") or core_count()))


def _torchrun_command(per_node: int, nodes: int) -> str:
    return f"torchrun --nnodes {nodes} --nproc-per-node {per_node} … -m candle_cli train …"


def _srun_command(per_node: int, nodes: int) -> str:
    return (
        f"srun --nodes {nodes} --ntasks-per-node {per_node} --gpus-per-node {per_node} "
        "--cpus-per-task 8 --kill-on-bad-exit candle train …"
    )
