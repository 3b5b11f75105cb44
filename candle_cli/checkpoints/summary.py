"""A model's size and cost, by part."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from candle_cli.encoders.depth import DepthEstimator, is_on_disk
from candle_cli.imaging.sizes import COST_SIZE, Size
from candle_cli.models.config import ModelConfig
from candle_cli.models.priors import Priors
from candle_cli.models.restormer.reference import in_reference_form

_NESTED_PARTS = ("bfacg", "sffb", "prompt")


def summarise(
    config: ModelConfig, weights: Mapping[str, Tensor] | None = None, size: Size = COST_SIZE
) -> dict[str, Any]:
    """Count parameters and GMACs for one pass over `size`. The encoder's weights are not needed.

    The GMACs are None for a network that cannot run at that size on a CPU.
    """
    encoder = config.meta_encoder()
    seen = torch.empty(1, 3, *size[::-1], device="meta")
    tokens = encoder(seen) if encoder else ()
    # The meta device computes nothing, but a network that is not candle's may not run on it.
    with torch.device("cpu" if config.is_foreign else "meta"), torch.no_grad():
        model = in_reference_form(config.build(encoder, weights)).eval()
        image = torch.rand(1, 3, *size[::-1])
        priors = Priors([torch.rand(t.shape) for t in tokens], torch.rand(1, 6, *size[::-1]))

        def measure(network: nn.Module, name: str) -> dict[str, dict[str, Any]]:
            try:
                return _by_part(network, lambda: model.runners[name](network, image, priors))
            except Exception:
                if not config.is_foreign:
                    raise
                # Another project's network may need CUDA, or a larger image.
                parts = _by_part(network, lambda: None)
                return {name: part | {"gmacs": None} for name, part in parts.items()}

        parts = measure(model.backbone, "backbone")
        summary: dict[str, Any] = {"architecture": config.network.kind, **_total(parts)}
        summary |= {"parts": parts, "encoder": None, "refiner": None, "depth_model": None}
        if encoder:
            cost = _total(_by_part(encoder, lambda: encoder(seen)))
            summary["encoder"] = {"name": config.encoder.name, "layers": encoder.layers, **cost}
        if refiner := model.refiner:
            summary["refiner"] = _total(measure(refiner, "refiner"))
    summary["trained"] = sum(each.numel() for each in model.parameters() if each.requires_grad)
    if depth := config.used_depth:
        summary["depth_model"] = {"name": depth.model, **_depth_cost(depth.model, size)}
    others = {key: summary[key] for key in ("refiner", "encoder", "depth_model") if summary[key]}
    return summary | {"size": size, "total": _total({"backbone": summary} | others)}


def _depth_cost(name: str, size: Size) -> dict[str, float | None]:
    """It is counted only if it is on this disk, since its architecture comes with its weights."""
    if not is_on_disk(name):
        return {"parameters": None, "gmacs": None}
    estimate = DepthEstimator(name)
    return _total(
        _by_part(estimate.network, lambda: estimate(np.zeros((*size[::-1], 3), np.uint8)))
    )


def _part_of(name: str) -> str:
    steps = name.split(".")
    return next((step for step in steps if step in _NESTED_PARTS), steps[0])


def _by_part(network: nn.Module, run: Callable[[], object]) -> dict[str, dict[str, Any]]:
    parameters, operations = Counter[str](), Counter[str]()
    for name, parameter in network.named_parameters():
        parameters[_part_of(name)] += parameter.numel()
    # The counter does not know the CPU's fused attention.
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        run()
    # The counter names a module by its path, such as `CANDLE.stem`. A module's count
    # includes the modules inside it, so it is taken from the next counted module around it.
    counts = {
        re.sub(r"^\w+\.?", "", path, count=1): sum(by_operator.values())
        for path, by_operator in counter.get_flop_counts().items()
    }
    operations["other"] = counter.get_total_flops()
    for name in filter(None, counts):
        outer = max((each for each in counts if name.startswith(f"{each}.")), key=len, default="")
        operations[_part_of(name)] += counts[name]
        operations[_part_of(outer) or "other"] -= counts[name]
    return {
        part: {"parameters": parameters[part], "gmacs": operations[part] / 2e9}
        for part in parameters | operations
    }


def _total(parts: dict[str, dict[str, Any]]) -> dict[str, float | None]:
    columns = {key: [part[key] for part in parts.values()] for key in ("parameters", "gmacs")}
    return {key: None if None in column else sum(column) for key, column in columns.items()}
