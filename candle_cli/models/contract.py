"""The network contract, which the built-in networks and users' own both follow.

A network is an `nn.Module` that maps B×3×H×W in [0, 1] to the same shape. Its `forward` takes
`image`, or `image, priors`. Everything else is optional, and docs/extending.md describes it.
"""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

from torch import Tensor, nn


class NetworkSpec(Protocol):
    """What is known of a network before it is built."""

    @property
    def dino(self) -> bool:
        """Whether `priors.semantic` must hold the encoder's tokens."""

    @property
    def geometry(self) -> str:
        """What `priors.geometry` must be made from: depth, normals or none."""

    def build(self, token_width: int, weights: Mapping[str, Tensor] | None) -> nn.Module:
        """Build the network. It may read its sizes from `weights`, but the caller loads them."""


def takes_priors(network: nn.Module | type[nn.Module]) -> bool:
    """Whether `forward` has a second argument that is required, or that is called `priors`."""
    arguments = list(inspect.signature(network.forward).parameters.values())
    return any(
        argument.name == "priors"
        or (argument.default is argument.empty and argument.kind == argument.POSITIONAL_OR_KEYWORD)
        for argument in arguments[1 + isinstance(network, type) :][:1]
    )


def declared_needs(network: Any) -> dict[str, Any]:
    """The `dino` and `geometry` that a network, or its class, asks for."""
    dino, geometry = (getattr(network, name, None) for name in ("uses_dino", "uses_geometry"))
    is_module = hasattr(network, "forward")
    return {
        "dino": is_module and takes_priors(network) if dino is None else dino,
        "geometry": geometry or "none",
    }


def size_multiple(network: nn.Module) -> int:
    return int(getattr(network, "size_multiple", 1))


def declaring(network: nn.Module, method: str) -> Iterator[Any]:
    """The outermost modules of a network that have `method`."""
    if callable(getattr(network, method, None)):
        yield network
    else:
        for child in network.children():
            yield from declaring(child, method)
