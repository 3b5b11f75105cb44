"""Mixed precision with fewer casts than autocast makes by itself."""

import torch
from torch import Tensor


def _device_type(tensor: Tensor) -> str:
    """The meta device, on which memory is counted, has no autocast, and borrows the CPU's."""
    return "cpu" if tensor.is_meta else tensor.device.type


def product_type(features: Tensor) -> torch.dtype:
    """The type in which a matrix product with the features is computed."""
    kind = _device_type(features)
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else features.dtype


def without_autocast(features: Tensor) -> torch.autocast:
    return torch.autocast(_device_type(features), enabled=False)


def cast_together(dtype: torch.dtype, *weights: Tensor) -> list[Tensor]:
    """One cast for all the weights, where autocast would launch one for each."""
    if all(weight.dtype == dtype for weight in weights):
        return list(weights)
    flat = torch.cat([weight.flatten() for weight in weights]).to(dtype)
    parts = flat.split([weight.numel() for weight in weights])
    return [part.view(weight.shape) for part, weight in zip(parts, weights, strict=True)]
