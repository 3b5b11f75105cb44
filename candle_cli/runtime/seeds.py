"""Seeding every generator that a network may draw from: torch's, Python's and NumPy's."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_everything(seed: int, device: torch.device | None = None) -> None:
    """With a `device`, every other GPU is left alone."""
    torch.default_generator.manual_seed(seed)
    if device is None or device.type == "mps":
        torch.manual_seed(seed)
    elif device.type == "cuda":
        torch.cuda.init()
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Draw the same numbers each time, and leave the caller's generators as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    gpus = [device] if device.type == "cuda" else []
    try:
        with torch.random.fork_rng(gpus, device_type="cuda"):
            seed_everything(seed, device)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
