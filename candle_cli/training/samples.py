"""An endless, numbered stream of crops.

Sample n depends on the seed and on n alone. So a resumed run, or one on more devices, sees exactly
the same data, and no loader state needs saving.
"""

import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate

from candle_cli.errors import CandleError
from candle_cli.imaging.symmetry import D4, Symmetry
from candle_cli.imaging.tensors import to_tensor
from candle_cli.training.sources import Example, Source

Batch = dict[str, Tensor]
"""`input` and `truth`, and `geometry` if the model takes it."""


def as_tensors(example: Example, symmetry: Symmetry = D4[0]) -> Batch:
    sample = {
        key: symmetry.apply(to_tensor(getattr(example, key))[0]) for key in ("input", "truth")
    }
    if example.geometry is not None:
        sample["geometry"] = symmetry.apply_to_vectors(to_tensor(example.geometry)[0])
    return sample


@lru_cache(maxsize=16)
def _shuffled(seed: int, epoch: int, count: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 1, epoch]).permutation(count)


@dataclass(frozen=True)
class Crops(Dataset[Batch | CandleError]):
    """Indexed by the numbers of a batch's samples."""

    sources: Sequence[Source]
    weights: Sequence[float]
    side: int
    seed: int

    def __getitem__(self, numbers: Sequence[int]) -> Batch | CandleError:
        try:
            batch: Batch = default_collate([self.sample(number) for number in numbers])
        except CandleError as error:
            return error  # Raised in a worker, it would come back wrapped in a traceback.
        return batch

    def sample(self, number: int) -> Batch:
        rng = np.random.default_rng([self.seed, 0, number])
        source, index = self._pick(number, rng)
        return as_tensors(source.crop(index, self.side, rng), D4[rng.integers(len(D4))])

    def _pick(self, number: int, rng: np.random.Generator) -> tuple[Source, int]:
        if self.weights:
            odds = np.array(self.weights) / sum(self.weights)
            source = self.sources[rng.choice(len(odds), p=odds)]
            return source, int(rng.integers(len(source)))
        # Without weights, every pair comes once in each epoch.
        ends = np.cumsum([len(source) for source in self.sources])
        epoch, place = divmod(number, int(ends[-1]))
        index = int(_shuffled(self.seed, epoch, int(ends[-1]))[place])
        which = int(np.searchsorted(ends, index, side="right"))
        return self.sources[which], index - int(ends[which]) + len(self.sources[which])


def load_batches(
    crops: Crops, numbers: Sequence[Sequence[int]], workers: int, device: torch.device
) -> Iterator[Batch]:
    loader = DataLoader(
        crops,
        sampler=numbers,
        batch_size=None,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # Leaves the global generator, and so drop-path, alone.
    )
    for batch in loader:
        if isinstance(batch, CandleError):
            raise batch
        yield {key: value.to(device, non_blocking=True) for key, value in batch.items()}


def _start_worker(_: int) -> None:
    # Ctrl-C and schedulers signal the whole group. The trainer saves first, then ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    cv2.setNumThreads(0)
