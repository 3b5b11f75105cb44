"""Trying the user's network on random images, to find its faults and its size multiple early."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.models.contract import AmbiguousOutputError, eval_mode
from candle_cli.models.model import Model
from candle_cli.models.priors import Priors
from candle_cli.runtime.devices import autocast
from candle_cli.runtime.seeds import seeded
from candle_cli.runtime.user_code import user_code_errors

_SIDES = (64, 128, 256, 224, 240, 384)
"""A deep network fails on the small ones. The last three suit windows of 7, 5 and 3 pixels."""


def try_network(
    config: ModelConfig,
    model: Model,
    encoder: Callable[[Tensor], Sequence[Tensor]] | None,
    device: torch.device,
    *,
    precision: str = "fp32",
    more_sides: Sequence[int] = (),
) -> ModelConfig:
    """Run the user's network, and return `config` with what that shows. `encoder` is on `device`.

    It shows the files that the network imports, and its size multiple if none was declared.
    `model` pads to that multiple from now on, and its lazy modules have their weights.
    """
    if not config.own_network:
        return config
    network = config.own_network
    model.to(device)

    def run(height: int, width: int) -> None:
        image = torch.rand(1, 3, height, width, device=device)
        channels = {"depth": 6, "normals": 3}.get(network.geometry)
        geometry = torch.rand(1, channels, height, width, device=device) if channels else None
        with user_code_errors(f"{network.kind} failed on a {width}×{height} image"):
            model(image, Priors(encoder(image) if encoder else (), geometry), refine=False)

    def find_side() -> int:
        errors = []
        for side in dict.fromkeys((*_SIDES, *more_sides)):
            try:
                run(side, side)
                return side
            except AmbiguousOutputError:
                raise
            except CandleError as error:
                errors.append(error)
        if remark := network.misnamed_priors(model.backbone):
            raise CandleError(f"{errors[0]}.\n{remark}") from errors[0].__cause__
        raise errors[0]

    def find_multiple(side: int) -> int | None:
        """The smallest step by which a side that works may grow. None if the size is fixed."""
        for step in (step for step in range(1, side + 1) if side % step == 0):
            with suppress(CandleError):
                run(side + step, side + 2 * step)
                run(side + 3 * step, side)
                return step
        return None

    with torch.no_grad(), eval_mode(model), seeded(0, device), autocast(device, precision):
        side = find_side()
        if network.size_multiple is None and not hasattr(model.backbone, "size_multiple"):
            network = network.model_copy(update={"size_multiple": find_multiple(side)})
            model.size_multiple = network.size_multiple or 1
    return config.model_copy(update={"network": network.with_imported_files()})
