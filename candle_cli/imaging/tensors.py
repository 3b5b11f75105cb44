"""Converting between NumPy images and torch tensors."""

import numpy as np
import torch
from torch import Tensor

from candle_cli.imaging.arrays import Image, full_scale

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
