"""Reading weight files, and loading them into a network."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.runtime.pickles import unpickle_tensors


def read_weights(path: Path) -> dict[str, Any]:
    """A `.safetensors` or PyTorch file. No code in it is ever run."""
    if not path.is_file():
        raise CandleError(f"no weights file at {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path)
        return dict(unpickle_tensors(path))
    except Exception as error:  # Damaged files raise almost anything.
        raise CandleError(
            f"cannot read weights from {path}: it is cut off, damaged, or holds more than tensors"
        ) from error


def load_strictly(module: torch.nn.Module, weights: dict[str, Tensor], mismatch: str) -> None:
    """Load every tensor, or fail with `mismatch` and the first key at fault."""
    expected = {key: value.shape for key, value in module.state_dict().items()}
    for key in (*expected, *weights):
        if key not in weights or key not in expected:
            raise CandleError(f"{mismatch}: {key} is {'missing' if key in expected else 'unknown'}")
        if getattr(weights[key], "shape", None) != expected[key]:
            raise CandleError(f"{mismatch}: {key} should have the shape {tuple(expected[key])}")
    module.load_state_dict(weights)
