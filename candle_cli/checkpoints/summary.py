"""A model's size and cost, by part."""

from collections import Counter
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from candle_cli.encoders.dino import Encoder
from candle_cli.models.config import ModelConfig
from candle_cli.models.model import run_padded
from candle_cli.models.priors import Priors
from candle_cli.models.restormer.reference import in_reference_form

_NESTED_PARTS = ("bfacg", "sffb", "prompt")


def summarise(config: ModelConfig, side: int = 128) -> dict[str, Any]:
    """Counts for a side×side input. No weights are needed, and nothing is computed."""
    with torch.device("meta"):
        # Some timm releases make DINOv3's position periods on the CPU, whatever the default device.
        encoder = Encoder.untrained(config.encoder).to("meta") if config.uses_encoder else None
        model = config.build(encoder)
        image = torch.empty(1, 3, side, side)
        priors = Priors(encoder(image) if encoder else (), torch.empty(1, 6, side, side))
        backbone = in_reference_form(model.backbone)
        parts = _by_part(backbone, lambda: run_padded(backbone, model.multiple, image, priors))
        summary: dict[str, Any] = {
            "architecture": config.network.kind,
            **_total(parts),
            "parts": parts,
        }
        summary |= {"encoder": None, "refiner": None}
        if encoder:
            cost = _total(_by_part(encoder, lambda: encoder(image)))
            summary["encoder"] = {"name": config.encoder.name, "layers": encoder.layers, **cost}
        if refiner := model.refiner:
            summary["refiner"] = _total(
                _by_part(
                    refiner, lambda: run_padded(refiner, model.refiner_multiple, image, Priors())
                )
            )
    return summary


def _part_of(name: str) -> str:
    steps = name.split(".")
    return next((step for step in steps if step in _NESTED_PARTS), steps[0])


def _by_part(network: nn.Module, run: Any) -> dict[str, dict[str, float]]:
    parameters: Counter[str] = Counter()
    for name, parameter in network.named_parameters():
        parameters[_part_of(name)] += parameter.numel()

    # Charge the operations between two module boundaries to the innermost open module.
    counter, operations, open_parts = FlopCounterMode(display=False), Counter[str](), ["other"]

    def settle() -> None:
        operations[open_parts[-1]] += counter.get_total_flops() - operations.total()

    def watch(module: nn.Module, part: str) -> None:
        def enter(*_: object) -> None:
            settle()
            open_parts.append(part)

        def leave(*_: object) -> None:
            settle()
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


def _total(parts: dict[str, dict[str, float]]) -> dict[str, float]:
    return {key: sum(part[key] for part in parts.values()) for key in ("parameters", "gmacs")}
