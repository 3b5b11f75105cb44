"""How many processes a run has, and who starts them: candle itself, torchrun or SLURM's srun."""

import os
from dataclasses import dataclass
from typing import Literal

from candle_cli.errors import CandleError, counted

_INTERACTIVE_STEP = "4294967290"


@dataclass(frozen=True)
class Topology:
    launcher: Literal["candle", "torchrun", "srun"]
    per_node: int
    nodes: int

    @property
    def size(self) -> int:
        return self.per_node * self.nodes


def find_topology(devices: int, nodes: int) -> Topology:
    """A launcher's own numbers count. `devices` and `nodes` must be 1, or agree with them."""
    found = _torchrun() or _srun()
    if found is None:
        if nodes > 1 and not {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys():
            raise CandleError(
                f"{nodes} nodes need a launcher that starts a process for each GPU:\n"
                f"{_srun_line(devices, nodes)}, or torchrun --nnodes {nodes} "
                f"--nproc-per-node {devices} … -m candle_cli train …"
            )
        return Topology("candle", devices, nodes)
    if devices not in (1, found.per_node) or nodes not in (1, found.nodes):
        wanted = (devices if devices > 1 else found.per_node, nodes if nodes > 1 else found.nodes)
        command = f"torchrun --nnodes {wanted[1]} --nproc-per-node {wanted[0]} … -m candle_cli …"
        raise CandleError(
            f"{found.launcher} started {found.per_node} on each of {counted(found.nodes, 'node')}, "
            "which is not one process for each device that you asked for.\n"
            f"Use {_srun_line(*wanted) if found.launcher == 'srun' else command}"
        )
    return found


def check_gpus(topology: Topology, visible: int) -> None:
    if topology.launcher == "srun" and visible < topology.per_node:
        raise CandleError(
            f"each task sees {counted(visible, 'GPU')}, and must see all {topology.per_node} of "
            "its node, which --gpus-per-task prevents.\n"
            f"Use {_srun_line(topology.per_node, topology.nodes)}"
        )


def _srun_line(per_node: int, nodes: int) -> str:
    return (
        f"srun --nodes {nodes} --ntasks-per-node {per_node} --gpus-per-node {per_node} "
        "candle train …"
    )


def _torchrun() -> Topology | None:
    if "LOCAL_WORLD_SIZE" not in os.environ:
        return None
    per_node, size = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["WORLD_SIZE"])
    return Topology("torchrun", per_node, size // per_node) if size > 1 else None


def _srun() -> Topology | None:
    """Only srun starts tasks. A batch script or a shell has SLURM's variables, and one process."""
    get = os.environ.get
    step = get("SLURM_STEP_ID", get("SLURM_STEPID"))
    is_script = step is None and get("ENVIRONMENT") == "BATCH"
    is_shell = step == _INTERACTIVE_STEP or get("SLURM_JOB_NAME") == "bash"
    tasks = int(get("SLURM_STEP_NUM_TASKS") or get("SLURM_NTASKS") or 1)
    if get("SLURM_PROCID") is None or is_script or is_shell or tasks == 1:
        return None
    nodes = int(get("SLURM_STEP_NUM_NODES") or get("SLURM_NNODES") or 1)
    if tasks % nodes or "," in get("SLURM_STEP_TASKS_PER_NODE", ""):
        raise CandleError(
            f"srun spread {tasks} tasks unevenly over {nodes} nodes.\n"
            f"Use {_srun_line(-(-tasks // nodes), nodes)}"
        )
    return Topology("srun", tasks // nodes, nodes)
