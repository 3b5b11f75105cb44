"""The network contract, which the built-in networks and users' own both follow.

A network is an `nn.Module` that maps B×3×H×W in [0, 1] to the same shape. Its `forward` takes
`image`, or `image, priors`. Everything else is optional, and docs/extending.md describes it.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from candle_cli.errors import CandleError, name_some


def priors_argument(network: Any) -> str | None:
    """The name of `forward`'s second argument, if that is required or is called `priors`."""
    if not hasattr(network, "forward"):  # A function that builds a network.
        return None
    arguments = list(inspect.signature(network.forward).parameters.values())
    for second in arguments[1 + isinstance(network, type) :][:1]:
        is_required = second.default is second.empty and second.kind == second.POSITIONAL_OR_KEYWORD
        if second.name == "priors" or is_required:
            return second.name
    return None


def declared_needs(network: Any) -> dict[str, Any]:
    """The `dino` and `geometry` that a network or a guidance, or its class, asks for."""
    dino, geometry = (getattr(network, name, None) for name in ("uses_dino", "uses_geometry"))
    return {
        "dino": bool(priors_argument(network)) if dino is None else dino,
        "geometry": geometry or "none",
    }


def tensors_in(returned: Any) -> list[Tensor]:
    """The tensors that a network returned, in order. Nested lists and dicts are flattened."""
    if isinstance(returned, Mapping):
        returned = list(returned.values())
    if isinstance(returned, list | tuple):
        return [tensor for item in returned for tensor in tensors_in(item)]
    return [returned] if isinstance(returned, Tensor) else []


class AmbiguousOutputError(CandleError):
    """The user must say which of the network's outputs is the restored image."""


def choose_output(name: str, outputs: list[Tensor], image: Tensor, index: int | None) -> int:
    """The index of the restored image: `index`, or else the one output with the input's shape."""
    fitting = [number for number, output in enumerate(outputs) if output.shape == image.shape]
    # Some networks return their other outputs only in training mode, so one output needs no index.
    if len(fitting) == 1 and (index is None or len(outputs) == 1):
        return fitting[0]
    if index is not None and (index + len(outputs) if index < 0 else index) in fitting:
        return index
    shapes = name_some((tuple(output.shape) for output in outputs), 4) or "no tensor"
    found = f"{name} returned {shapes} for an input of {tuple(image.shape)}"
    if not fitting:
        raise CandleError(
            f"{found}, and must return a tensor of that shape; declare size_multiple if it "
            "downsamples"
        )
    raise AmbiguousOutputError(
        f"{found}. Those of that shape, counted from 0, are: {name_some(fitting, 16)}.\n"
        "Choose the restored image with --output-index N in candle import, with "
        "model.network.output_index in a recipe, or with output_index in the class"
    )


@contextmanager
def in_mode(network: nn.Module, *, training: bool) -> Iterator[None]:
    """Change a network's mode for a while. `train()` is called, since layers may override it."""
    modes = [(module, module.training) for module in network.modules()]
    network.train(training)
    try:
        yield
    finally:
        for module, before in modes:  # A parent comes before its children, and sets them too.
            if module.training != before:
                module.train(before)


eval_mode = partial(in_mode, training=False)


def declaring(network: nn.Module, method: str) -> Iterator[Any]:
    """The outermost modules of a network that have `method`."""
    if callable(getattr(network, method, None)):
        yield network
    else:
        for child in network.children():
            yield from declaring(child, method)
