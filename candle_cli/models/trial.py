"""Trying a model on random images, to find its faults and its size multiples early."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.models.contract import AmbiguousOutputError, eval_mode
from candle_cli.models.external import OwnNetwork
from candle_cli.models.model import Model
from candle_cli.models.parts import with_own_parts
from candle_cli.models.priors import Priors
from candle_cli.runtime.devices import autocast
from candle_cli.runtime.seeds import seeded
from candle_cli.runtime.user_code import user_code_errors

_SIDES = (64, 128, 256, 224, 240, 384)
"""A deep network fails on the small ones. The last three suit windows of 7, 5 and 3 pixels."""

Encode = Callable[[Tensor], Sequence[Tensor]]


def try_model(
    config: ModelConfig,
    model: Model,
    encoder: Encode | None,
    device: torch.device,
    *,
    more_sides: Sequence[int] = (),
    unguided: bool = False,
) -> ModelConfig:
    """Run the user's parts, and return `config` with what that shows. `encoder` is on `device`.

    It shows the files that they import, their members, and each size multiple that no class
    declares. `model` pads to that multiple from now on, and its lazy modules have their weights.
    With `unguided`, the model must also run without the encoder.
    """
    if not (config.own_parts or unguided):
        return config
    model.to(device)
    with torch.no_grad(), eval_mode(model), seeded(0, device):
        for key, name in (("network", "backbone"), ("refiner", "refiner")):
            if not (settings := getattr(config, key)):
                continue
            trial = _Trial(config, model, name, encoder, device)
            side = trial.find_side((*_SIDES, *more_sides))
            network = model.get_submodule(name)
            if isinstance(settings, OwnNetwork) and not (
                settings.size_multiple or hasattr(network, "size_multiple")
            ):
                settings = settings.model_copy(update={"size_multiple": trial.find_multiple(side)})
                config = config.model_copy(update={key: settings})
                model.runners[name] = settings.runner(network)
            if unguided:
                _Trial(config, model, name, None, device).run(side, side, _WITHOUT_ENCODER)
    config = config.model_copy(update={"members": model.members})
    return with_own_parts(config, lambda part: part.with_imported_files())


def failure_in(
    precision: str, config: ModelConfig, model: Model, encoder: Encode | None, device: torch.device
) -> CandleError | None:
    """Why a model that passed `try_model` cannot run in `precision`. None if it can.

    On CUDA, an FFT in half precision fails unless the sides are powers of two.
    """
    if precision == "fp32" or not config.is_foreign:
        return None
    with torch.no_grad(), eval_mode(model), seeded(0, device):
        for name in config.networks:
            trial = _Trial(config, model.to(device), name, encoder, device)
            with suppress(CandleError):  # It may take only one size, which is then not tried.
                side = trial.find_side([3 * side for side in _SIDES[:2]])
                try:
                    with autocast(device, precision):
                        trial.run(side, side, f" in {precision}")
                except CandleError as error:
                    return error
    return None


_WITHOUT_ENCODER = " without DINO's features, which a stage with guided=false does not give"


@dataclass(frozen=True)
class _Trial:
    """Runs the backbone or the refiner by itself."""

    config: ModelConfig
    model: Model
    name: str
    encoder: Encode | None
    device: torch.device

    def run(self, height: int, width: int, how: str = "") -> None:
        image = torch.rand(1, 3, height, width, device=self.device)
        channels = {"depth": 6, "normals": 3}.get(self.config.geometry)
        geometry = torch.rand(1, channels, height, width, device=self.device) if channels else None
        priors = Priors(self.encoder(image) if self.encoder else (), geometry)
        runner = self.model.runners[self.name]
        with user_code_errors(f"{runner.name} failed on a {width}×{height} image{how}"):
            runner(self.model.get_submodule(self.name), image, priors)

    def find_side(self, sides: Sequence[int]) -> int:
        errors = []
        for side in dict.fromkeys(sides):
            try:
                self.run(side, side)
                return side
            except AmbiguousOutputError:
                raise
            except CandleError as error:
                errors.append(error)
        settings, network = self.config.networks[self.name], self.model.get_submodule(self.name)
        if isinstance(settings, OwnNetwork) and (remark := settings.misnamed_priors(network)):
            raise CandleError(f"{errors[0]}.\n{remark}") from errors[0].__cause__
        raise errors[0]

    def find_multiple(self, side: int) -> int | None:
        """The smallest step by which a side that works may grow. None if the size is fixed."""
        for step in (step for step in range(1, side + 1) if side % step == 0):
            with suppress(CandleError):
                self.run(side + step, side + 2 * step)
                self.run(side + 3 * step, side)
                return step
        return None
