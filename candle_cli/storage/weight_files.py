"""Reading weight files by their content, and loading them into a network."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.storage.pickles import PICKLE_MAGIC, ZIP_MAGIC, unpickle_tensors


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(40)


def is_safetensors(path: Path) -> bool:
    """Such a file starts with its header's length, in eight bytes, and then the JSON header."""
    return _start(path)[4:9] == b"\0\0\0\0{"


def read_weights(path: Path) -> dict[str, Any]:
    """A safetensors or PyTorch file, whatever its name. No code in it is ever run."""
    if not path.is_file():
        raise CandleError(f"no weights file at {path}")
    start, safe = _start(path), is_safetensors(path)
    if not safe and not start.startswith((ZIP_MAGIC, PICKLE_MAGIC)):
        # A download page or a Git LFS pointer shows itself in its first bytes.
        found = f"starts with {str(start)[1:]}" if start else "is empty"
        raise CandleError(f"{path} is not a safetensors or PyTorch file: it {found}")
    try:
        content = load_file(path) if safe else unpickle_tensors(path)
    except (CandleError, MemoryError):
        raise
    except Exception as error:  # Damaged files raise almost anything.
        raise CandleError(f"cannot read weights from {path}: {_fault(path, start)}") from error
    return content if isinstance(content, dict) else {"": content}


def _fault(path: Path, start: bytes) -> str:
    if start.startswith(ZIP_MAGIC) and zipfile.is_zipfile(path):
        return "it is a zip archive that torch.save did not write, or is damaged; try unpacking it"
    if start.startswith(PICKLE_MAGIC) and not is_safetensors(path):
        return "it is cut off, or a pickle of more than tensors that torch.save did not write"
    return "it is cut off or damaged; copy or download it again"


def load_strictly(module: torch.nn.Module, weights: Mapping[str, Tensor], mismatch: str) -> None:
    """Load every tensor, or fail with `mismatch` and the first key at fault."""
    expected = {key: value.shape for key, value in module.state_dict().items()}
    for key in (*expected, *weights):
        if key not in weights or key not in expected:
            raise CandleError(f"{mismatch}: {key} is {'missing' if key in expected else 'unknown'}")
        if getattr(weights[key], "shape", None) != expected[key]:
            raise CandleError(f"{mismatch}: {key} should have the shape {tuple(expected[key])}")
    module.load_state_dict(weights)
