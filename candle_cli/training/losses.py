"""The loss: a weighted sum of named terms. The default is Eq. 9 of the paper.

A term maps the restored batch and its ground truth to a scalar tensor. It must be a mean over the
batch, so that the batch can be split into micro-batches and between devices. A user's term may
also ask for `image` and `outputs`, by having further arguments with those names.
"""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import torch
from pydantic import ConfigDict, Field, NonNegativeFloat, ValidationError, model_validator
from torch import Tensor, nn

from candle_cli.errors import CandleError
from candle_cli.metrics.perceptual import load_lpips
from candle_cli.metrics.torch_metrics import tensor_ssim
from candle_cli.runtime.settings import Settings
from candle_cli.runtime.user_code import (
    import_object,
    is_reference,
    split_reference,
    user_code_errors,
)

Term = Callable[..., Tensor]


class Prediction(NamedTuple):
    """What a loss may compare with the ground truth."""

    restored: Tensor
    image: Tensor
    """The network's input."""
    outputs: Sequence[Tensor] = ()
    """Every tensor that the backbone returned, if a term asks for them."""


class LossConfig(Settings):
    """The weight of each term. Any further key names a user's term, as FILE.py:NAME."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, NonNegativeFloat] = Field(init=False)

    l1: NonNegativeFloat = 1.0
    ssim: NonNegativeFloat = 0.7
    mse: NonNegativeFloat = 0.0
    charbonnier: NonNegativeFloat = 0.0
    colour: NonNegativeFloat = 0.0
    frequency: NonNegativeFloat = 0.0
    lpips: NonNegativeFloat = 0.0

    @model_validator(mode="after")
    def _check_terms(self) -> Self:
        if unknown := [key for key in self.model_extra or () if not is_reference(key)]:
            raise ValidationError.from_exception_data(
                "loss", [{"type": "extra_forbidden", "loc": (key,), "input": 0} for key in unknown]
            )
        if not self.weights:
            raise ValueError("at least one loss term needs a weight above 0")
        return self

    @property
    def weights(self) -> dict[str, float]:
        return {key: weight for key, weight in self.document().items() if weight}


def colour_angle(restored: Tensor, gt: Tensor) -> Tensor:
    """The mean angle between linear RGB pixels, approximately, in radians. Skips dark pixels."""
    linear = ((image.clamp(min=0) + 0.055) ** 2.4 for image in (restored, gt))
    a, b = (light * light.square().sum(1, keepdim=True).rsqrt() for light in linear)
    chord = ((a - b).square().sum(1) + 1e-6).sqrt()
    is_lit = gt.amax(1) > 40 / 255
    return ((chord * is_lit).sum((1, 2)) / (is_lit.sum((1, 2)) + 0.1 * chord[0].numel())).mean()


TERMS: dict[str, Term] = {
    "l1": lambda a, b: (a - b).abs().mean(),
    "ssim": lambda a, b: 1 - tensor_ssim(a, b),
    "mse": lambda a, b: (a - b).square().mean(),
    "charbonnier": lambda a, b: ((a - b).square() + 1e-6).sqrt().mean(),
    "colour": colour_angle,
    "frequency": lambda a, b: torch.fft.rfft2(a - b, norm="ortho").abs().mean(),
}


def load_term(key: str, device: torch.device, metric_weights: Path | None = None) -> Term:
    if key in TERMS:
        return TERMS[key]
    if key == "lpips":
        network = load_lpips(metric_weights).to(device).eval().requires_grad_(False)
        return lambda restored, gt: network(restored, gt, normalize=True).mean()
    term = import_object(key)
    with user_code_errors(f"the loss term {key} failed"):
        term = term() if isinstance(term, type) else term
        return term.to(device).eval().requires_grad_(False) if isinstance(term, nn.Module) else term


def _extra_arguments(term: Term) -> list[str]:
    """Which of `image` and `outputs` a term asks for, after its first two arguments."""
    with suppress(ValueError):  # A compiled function has no signature.
        arguments = inspect.signature(term.forward if isinstance(term, nn.Module) else term)
        return [name for name in list(arguments.parameters)[2:] if name in ("image", "outputs")]
    return []


class Loss:
    def __init__(self, config: LossConfig, load: Callable[[str], Term]) -> None:
        self._weights = config.weights
        self._terms = {key: load(key) for key in self._weights}
        self._extras = {key: _extra_arguments(term) for key, term in self._terms.items()}
        self.needs_outputs = any("outputs" in names for names in self._extras.values())
        short = [split_reference(key)[1] for key in self._terms]
        self.names = [
            name if short.count(name) == 1 else key
            for name, key in zip(short, self._terms, strict=True)
        ]

    def __call__(self, prediction: Prediction, gt: Tensor) -> Tensor:
        """Returns a vector: the weighted sum, and then the value of each term in `names`."""
        prediction = prediction._replace(restored=prediction.restored.contiguous())
        gt = gt.contiguous()
        values = {key: self._value(key, prediction, gt) for key in self._terms}
        total = sum(self._weights[key] * value for key, value in values.items())
        return torch.stack([torch.as_tensor(total), *(v.detach() for v in values.values())])

    def _value(self, key: str, prediction: Prediction, gt: Tensor) -> Tensor:
        restored, image, outputs = prediction
        if not is_reference(key):
            return self._terms[key](restored, gt).reshape(()).float()
        offered = {"image": image.contiguous(), "outputs": [each.contiguous() for each in outputs]}
        extras = {name: offered[name] for name in self._extras[key]}
        with user_code_errors(f"the loss term {key} failed"):
            value = self._terms[key](restored, gt, **extras)
        if not (isinstance(value, Tensor) and value.numel() == 1):
            raise CandleError(f"the loss term {key} must return a scalar tensor")
        return value.reshape(()).float()

    def check(self, side: int, device: torch.device) -> None:
        """Call the user's terms once, so that a late stage's term cannot fail days later.

        A term that needs the network's outputs is left to a pass with the network.
        """
        for key in filter(is_reference, self._terms):
            if "outputs" not in self._extras[key]:
                restored, gt, image = torch.rand(3, 2, 3, side, side, device=device)
                if not self._value(
                    key, Prediction(restored.requires_grad_(), image), gt
                ).requires_grad:
                    raise CandleError(
                        f"the loss term {key} must return a scalar tensor that has a gradient"
                    )
