"""Between arrays and tensors, and reading other people's weight files."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.imaging.images import Image, full_scale
from candle_cli.runtime.pickles import unpickle_tensors

CPU = torch.device("cpu")


def to_tensor(image: Image, device: torch.device = CPU) -> Tensor:
    """An H×W×C array as a 1×C×H×W float32 tensor, channels-last. Integers are scaled to 0..1."""
    pixels = torch.from_numpy(np.require(image, requirements=["C", "W"]))
    if device.type == "cuda":
        pixels = pixels.pin_memory().to(device, non_blocking=True)
    batch = pixels.to(device)[None].permute(0, 3, 1, 2).float()
    return batch if image.dtype.kind == "f" else batch.div_(full_scale(image.dtype))


def to_image(batch: Tensor) -> Image:
    """A 1×C×H×W tensor as an H×W×C float32 array."""
    return batch[0].detach().float().permute(1, 2, 0).contiguous().cpu().numpy()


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
