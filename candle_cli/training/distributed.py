"""One process or many. Lightning Fabric starts them, or finds those of torchrun or SLURM."""

import logging
import os
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from candle_cli.runtime.devices import choose_devices
from candle_cli.runtime.parallel import core_count


class Cluster:
    """Gradients are summed here, not by DistributedDataParallel, which cannot follow stages that
    freeze different parts. One sum then also carries the loss and the wish to stop.
    """

    def __init__(self, device: str = "auto", devices: int = 1, nodes: int = 1) -> None:
        # torchrun and SLURM have already decided how many processes there are.
        devices = int(os.environ.get("LOCAL_WORLD_SIZE", devices))
        if "LOCAL_WORLD_SIZE" in os.environ:
            nodes = int(os.environ["WORLD_SIZE"]) // devices
        chosen = choose_devices(device, devices)
        self.local_size = devices
        self.device, self.rank, self.size = chosen[0], 0, devices * nodes
        self._fabric: Any = None
        if self.size > 1:
            self._launch(chosen, nodes)

    def _launch(self, chosen: list[torch.device], nodes: int) -> None:
        from lightning_fabric import Fabric

        logging.getLogger("lightning_fabric").setLevel(logging.ERROR)
        kind = chosen[0].type
        devices = [device.index for device in chosen] if kind == "cuda" else len(chosen)
        with warnings.catch_warnings(action="ignore"):
            self._fabric = Fabric(
                accelerator=kind, devices=devices, num_nodes=nodes, strategy="ddp"
            )
            self._fabric.launch()
        self.device, self.rank = self._fabric.device, self._fabric.global_rank
        if kind == "cpu":
            torch.set_num_threads(max(1, core_count() // len(chosen)))

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files and talks to the user."""
        return self.rank == 0

    def sum(self, values: Tensor) -> Tensor:
        return self._fabric.all_reduce(values, reduce_op="sum") if self._fabric else values

    def wait(self) -> None:
        if self._fabric:
            self._fabric.barrier()

    @contextmanager
    def leader_first(self) -> Iterator[None]:
        """The others wait, and then find what the leader downloaded or cached."""
        if not self.leads:
            self.wait()
        yield
        if self.leads:
            self.wait()

    def close(self) -> None:
        if self._fabric and torch.distributed.is_initialized():
            self.wait()
            torch.distributed.destroy_process_group()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """Turn Ctrl-C and SIGTERM into a flag, so that the step in hand is finished and saved."""
    requested = threading.Event()
    is_main = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if is_main else ()
    previous = {number: signal.signal(number, lambda *_: requested.set()) for number in signals}
    try:
        yield requested
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
