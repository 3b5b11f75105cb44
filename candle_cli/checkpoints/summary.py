"""A model's size and cost, by part."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from candle_cli.models.config import ModelConfig
from candle_cli.models.model import run_padded
from candle_cli.models.priors import Priors
from candle_cli.models.restormer.reference import in_reference_form

_NESTED_PARTS = ("bfacg", "sffb", "prompt")


def summarise(
    config: ModelConfig, weights: Mapping[str, Tensor] | None = None, side: int = 128
) -> dict[str, Any]:
    """Count parameters and GMACs for a side×side input. The encoder's weights are not needed.

    The GMACs are None for a network that cannot run at that size on a CPU.
    """
    encoder = config.meta_encoder()
    tokens = encoder(torch.empty(1, 3, side, side, device="meta")) if encoder else ()
    # The meta device computes nothing, but a network that is not candle's may not run on it.
    with torch.device("cpu" if config.is_foreign else "meta"), torch.no_grad():
        model = in_reference_form(config.build(encoder, weights)).eval()
        image = torch.rand(1, 3, side, side)
        priors = Priors([torch.rand(t.shape) for t in tokens], torch.rand(1, 6, side, side))
        try:
            parts = _by_part(model.backbone, lambda: model(image, priors, refine=False))
        except Exception:
            if not config.is_foreign:
                raise
            # Another project's network may need CUDA, or a larger image.
            parts = _by_part(model.backbone, lambda: None)
            parts = {name: part | {"gmacs": None} for name, part in parts.items()}
        summary: dict[str, Any] = {"architecture": config.network.kind, **_total(parts)}
        summary |= {"parts": parts, "encoder": None, "refiner": None}
        if encoder:
            cost = _total(_by_part(encoder, lambda: encoder(image.to("meta"))))
            summary["encoder"] = {"name": config.encoder.name, "layers": encoder.layers, **cost}
        if refiner := model.refiner:
            summary["refiner"] = _total(_by_part(refiner, lambda: run_padded(refiner, image)))
    return summary


def _part_of(name: str) -> str:
    steps = name.split(".")
    return next((step for step in steps if step in _NESTED_PARTS), steps[0])


def _by_part(network: nn.Module, run: Any) -> dict[str, dict[str, Any]]:
    parameters: Counter[str] = Counter()
    for name, parameter in network.named_parameters():
        parameters[_part_of(name)] += parameter.numel()

    # Each operation counts towards the innermost module that is running.
    counter, operations, open_parts = FlopCounterMode(display=False), Counter[str](), ["other"]

    def count_so_far() -> None:
        operations[open_parts[-1]] += counter.get_total_flops() - operations.total()

    def watch(module: nn.Module, part: str) -> None:
        def enter(*_: object) -> None:
            count_so_far()
            open_parts.append(part)

        def leave(*_: object) -> None:
            count_so_far()
            open_parts.pop()

        module.register_forward_pre_hook(enter)
        module.register_forward_hook(leave)

    for name, module in network.named_modules():
        watch(module, _part_of(name) or "other")
    with counter:
        run()
    return {
        part: {"parameters": parameters[part], "gmacs": operations[part] / 2e9}
        for part in parameters | operations
    }


def _total(parts: dict[str, dict[str, Any]]) -> dict[str, float | None]:
    columns = {key: [part[key] for part in parts.values()] for key in ("parameters", "gmacs")}
    return {key: None if None in column else sum(column) for key, column in columns.items()}
