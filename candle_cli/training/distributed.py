"""The processes of a run. With more than one, Lightning Fabric joins them and syncs gradients."""

import gc
import logging
import os
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from candle_cli.runtime.devices import available_devices, choose_device, choose_devices
from candle_cli.runtime.parallel import core_count
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training.launchers import Topology, check_gpus

_FOR_EVER = timedelta(days=365)
_SECONDS_TO_REPORT = 5


class Cluster:
    """One process. `Distributed` has the same interface for many."""

    rank, size, per_node = 0, 1, 1

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @property
    def is_main(self) -> bool:
        """Whether this is the one process that writes files and reports."""
        return self.rank == 0

    def wrap(self, model: nn.Module, may_skip_parameters: bool) -> nn.Module:
        """The model, with the gradients of the parts that now train averaged over processes."""
        return model

    def accumulating(self, wrapped: nn.Module, enabled: bool) -> AbstractContextManager[object]:
        """Keep a pass's gradients local, since more passes follow."""
        return nullcontext()

    def sum(self, values: Tensor) -> Tensor:
        return values

    def wait(self) -> None:
        """For all processes, however long they take."""

    @contextmanager
    def main_first(self) -> Iterator[None]:
        """The others wait, and then find what the main process downloaded or cached."""
        if not self.is_main:
            self.wait()
        yield
        if self.is_main:
            self.wait()


class Distributed(Cluster):
    def __init__(self, devices: list[torch.device], topology: Topology, progress: Progress) -> None:
        self._fabric = _launch(devices, topology)
        super().__init__(self._fabric.device)
        self.rank, self.size = self._fabric.global_rank, self._fabric.world_size
        self.per_node = topology.per_node
        if self.device.type == "cpu":
            torch.set_num_threads(max(1, core_count() // self.per_node))
        # Over gloo: it can wait without a limit, and notices at once when a process has died.
        self._patient: Any = dist.new_group(timeout=_FOR_EVER, backend="gloo")
        self._ring: Any = dist.new_group(timeout=_FOR_EVER, backend="gloo")
        self._failing = False
        self._watcher = threading.Thread(target=self._watch, args=[progress], daemon=True)
        self._watcher.start()

    def wrap(self, model: nn.Module, may_skip_parameters: bool) -> nn.Module:
        gc.collect()  # The last stage's wrapper keeps its hooks until it is collected.
        self._fabric.strategy._ddp_kwargs["find_unused_parameters"] = may_skip_parameters
        return self._fabric.setup_module(model, move_to_device=False)

    def accumulating(self, wrapped: nn.Module, enabled: bool) -> AbstractContextManager[object]:
        return self._fabric.no_backward_sync(wrapped, enabled)

    def sum(self, values: Tensor) -> Tensor:
        return self._fabric.all_reduce(values, reduce_op="sum")

    def wait(self) -> None:
        dist.all_reduce(torch.zeros(1), group=self._patient)

    def leave(self, failed: bool) -> None:
        """Tell the next process how this one ended."""
        self._failing = failed
        with suppress(RuntimeError) if failed else nullcontext():
            dist.send(torch.tensor([int(failed)]), (self.rank + 1) % self.size, self._ring)
        if not failed:
            self._watcher.join()
            self.wait()
            dist.destroy_process_group()

    def _watch(self, progress: Progress) -> None:
        """End this process if the one before it fails or dies, so that the whole ring ends.

        The main thread may be inside NCCL, which would wait for the lost process.
        """
        failed = torch.ones(1, dtype=torch.int64)
        with suppress(RuntimeError):
            dist.recv(failed, (self.rank - 1) % self.size, self._ring)
        if failed:
            if self._failing:
                time.sleep(_SECONDS_TO_REPORT)
            elif self.is_main:
                progress.notice("another process of this run has failed; stopping")
            os._exit(1)


@contextmanager
def joining(device: str, topology: Topology, progress: Progress = SILENT) -> Iterator[Cluster]:
    """Start or find the other processes. An exception in one ends them all."""
    if topology.size == 1:
        yield Cluster(choose_device(device))
        return
    if choose_device(device).type == "cuda":
        check_gpus(topology, sum(name.startswith("cuda") for name in available_devices()))
    cluster = Distributed(choose_devices(device, topology.per_node), topology, progress)
    try:
        yield cluster
        cluster.wait()
    except BaseException:
        cluster.leave(failed=True)
        raise
    cluster.leave(failed=False)


def _launch(devices: list[torch.device], topology: Topology) -> Any:
    from lightning_fabric import Fabric
    from lightning_fabric.plugins import environments

    logging.getLogger("lightning_fabric").setLevel(logging.ERROR)
    if topology.launcher == "srun":  # Fabric asks for these, which `srun -n` does not set.
        os.environ["SLURM_NTASKS_PER_NODE"] = str(topology.per_node)
        os.environ |= {"SLURM_NNODES": str(topology.nodes), "SLURM_NTASKS": str(topology.size)}
        if nodes := os.environ.get("SLURM_STEP_NODELIST"):
            os.environ["SLURM_NODELIST"] = nodes
    # Named, since Fabric would take any SLURM job for srun, and then start no process.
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
