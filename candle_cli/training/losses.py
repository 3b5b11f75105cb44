"""The loss: a weighted sum of named terms. The default is Eq. 9 of the paper.

A term maps the restored batch and its ground truth to a scalar tensor. It must be a mean over the
batch, so that the batch can be split into micro-batches and between devices. A term may
also ask for `image` and `outputs`, by having further arguments with those names.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pydantic import (
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeFloat,
    ValidationError,
    model_serializer,
    model_validator,
)
from torch import Tensor, nn

from candle_cli.errors import CandleError
from candle_cli.metrics.perceptual import load_lpips
from candle_cli.metrics.torch_metrics import tensor_ssim
from candle_cli.runtime.parts import Part
from candle_cli.runtime.settings import Settings
from candle_cli.runtime.user_code import (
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


class Weighted(Settings):
    """A term's weight and arguments. Without arguments, it is written and stored as a number."""

    weight: NonNegativeFloat = 1.0
    args: dict[str, JsonValue] = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _accept_number(cls, given: Any) -> Any:
        return given if isinstance(given, dict) else {"weight": given}

    @model_serializer(mode="wrap")
    def _as_stored(self, as_table: Callable[[Self], Any]) -> Any:
        return as_table(self) if self.args else self.weight


_UNUSED = Weighted(weight=0)


class LossConfig(Settings):
    """Each key is the kind of a term: one of these, or the user's FILE.py:NAME."""

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Weighted] = Field(init=False)

    l1: Weighted = Weighted(weight=1)
    ssim: Weighted = Weighted(weight=0.7)
    mse: Weighted = _UNUSED
    charbonnier: Weighted = _UNUSED
    colour: Weighted = _UNUSED
    frequency: Weighted = _UNUSED
    lpips: Weighted = _UNUSED

    @model_validator(mode="after")
    def _check_terms(self) -> Self:
        if unknown := [key for key in self.model_extra or () if not is_reference(key)]:
            raise ValidationError.from_exception_data(
                "loss", [{"type": "extra_forbidden", "loc": (key,), "input": 0} for key in unknown]
            )
        if not self.terms:
            raise ValueError("at least one loss term needs a weight above 0")
        return self

    @property
    def terms(self) -> dict[str, Weighted]:
        return {kind: term for kind, term in self if term.weight}


def colour_angle(restored: Tensor, gt: Tensor) -> Tensor:
    """The mean angle between linear RGB pixels, approximately, in radians. Skips dark pixels."""
    linear = ((image.clamp(min=0) + 0.055) ** 2.4 for image in (restored, gt))
    a, b = (light * light.square().sum(1, keepdim=True).rsqrt() for light in linear)
    chord = ((a - b).square().sum(1) + 1e-6).sqrt()
    is_lit = gt.amax(1) > 40 / 255
    return ((chord * is_lit).sum((1, 2)) / (is_lit.sum((1, 2)) + 0.1 * chord[0].numel())).mean()


def charbonnier(restored: Tensor, gt: Tensor, epsilon: float = 1e-3) -> Tensor:
    return ((restored - gt).square() + epsilon**2).sqrt().mean()


TERMS: dict[str, Term] = {
    "l1": lambda a, b: (a - b).abs().mean(),
    "ssim": lambda a, b: 1 - tensor_ssim(a, b),
    "mse": lambda a, b: (a - b).square().mean(),
    "charbonnier": charbonnier,
    "colour": colour_angle,
    "frequency": lambda a, b: torch.fft.rfft2(a - b, norm="ortho").abs().mean(),
}


class _TermPart(Part):
    built_in: ClassVar = TERMS


def load_term(
    kind: str, args: Mapping[str, Any], device: torch.device, metric_weights: Path | None = None
) -> Term:
    if kind == "lpips":
        network = load_lpips(metric_weights).to(device).eval().requires_grad_(False)
        return partial(lambda restored, gt: network(restored, gt, normalize=True).mean(), **args)
    term = _TermPart(kind=kind, args=dict(args)).as_function()
    with user_code_errors(f"the loss term {kind} failed"):
        return term.to(device).eval().requires_grad_(False) if isinstance(term, nn.Module) else term


def _extra_arguments(term: Term) -> list[str]:
    """Which of `image` and `outputs` a term asks for, after its first two arguments."""
    with suppress(ValueError):  # A compiled function has no signature.
        arguments = inspect.signature(term.forward if isinstance(term, nn.Module) else term)
        return [name for name in list(arguments.parameters)[2:] if name in ("image", "outputs")]
    return []


class Loss:
    def __init__(self, config: LossConfig, load: Callable[[str, Mapping[str, Any]], Term]) -> None:
        self._weights = {kind: term.weight for kind, term in config.terms.items()}
        self._terms = {kind: load(kind, term.args) for kind, term in config.terms.items()}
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
        extras: dict[str, Any] = {}
        if "image" in self._extras[key]:
            extras["image"] = image.contiguous()
        if "outputs" in self._extras[key]:
            extras["outputs"] = [each.contiguous() for each in outputs]
        with user_code_errors(f"the loss term {key} failed"):
            value = self._terms[key](restored, gt, **extras)
        if not (isinstance(value, Tensor) and value.numel() == 1):
            raise CandleError(f"the loss term {key} must return a scalar tensor")
        return value.reshape(()).float()

    def check(self, side: int, device: torch.device) -> None:
        """Call the terms once, so that a late stage's term cannot fail days later.

        A term that needs the network's outputs is left to a pass with the network.
        """
        for key in self._terms:
            if "outputs" not in self._extras[key]:
                restored, gt, image = torch.rand(3, 2, 3, side, side, device=device)
                if not self._value(
                    key, Prediction(restored.requires_grad_(), image), gt
                ).requires_grad:
                    raise CandleError(
                        f"the loss term {key} must return a scalar tensor that has a gradient"
                    )
