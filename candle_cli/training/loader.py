"""Making each step's micro-batches ahead, in other processes."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import cv2
import torch
from torch.utils.data import DataLoader, Dataset

from candle_cli.errors import CandleError
from candle_cli.runtime.signals import STOP_SIGNALS, starting_helpers
from candle_cli.training.batches import Batch, HostBatch
from candle_cli.training.samples import Crops, Request


@dataclass(frozen=True)
class _Steps(Dataset[list[HostBatch] | CandleError]):
    crops: Crops

    def __getitem__(self, request: Request) -> list[HostBatch] | CandleError:
        try:
            return self.crops.micro_batches(request)
        except CandleError as error:
            return error  # Raised in a worker, it would come back wrapped in a traceback.


@contextmanager
def loading(
    crops: Crops, requests: Iterable[Request], workers: int, device: torch.device
) -> Iterator[Iterator[list[Batch]]]:
    """The workers end with the block, however it ends."""
    loader = DataLoader(
        _Steps(crops),
        sampler=requests,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # Leaves the global generator, and so drop-path, alone.
    )
    with starting_helpers():
        steps: Any = iter(loader)

    def on_device() -> Iterator[list[Batch]]:
        for batches in steps:
            if isinstance(batches, CandleError):
                raise batches
            yield [batch.to(device) for batch in batches]

    try:
        yield on_device()
    finally:
        if workers:
            # torch does this when the iterator is collected, which a traceback prevents.
            steps._shutdown_workers()
            for worker in steps._workers:
                worker.kill()


def _unchanged(batches: Any) -> Any:
    return batches


def _start_worker(_: int) -> None:
    # Ctrl-C and schedulers signal the whole group. The trainer saves first, then ends its workers.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_the_trainer, daemon=True).start()
    cv2.setNumThreads(0)


def _exit_with_the_trainer() -> None:
    """A killed trainer cannot end its workers, and they would keep its sockets open for ever."""
    trainer: Any = multiprocessing.parent_process()
    trainer.join()
    os._exit(1)
