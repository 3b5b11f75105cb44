"""A network from the user's own code."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, PrivateAttr
from torch import nn

from candle_cli.errors import CandleError
from candle_cli.models.contract import declared_needs
from candle_cli.runtime.settings import Settings
from candle_cli.runtime.user_code import (
    blaming,
    import_object,
    import_source,
    locate,
    split_reference,
)


class CustomConfig(Settings):
    """It imports nothing until `with_code` has said which code the user trusts."""

    kind: str
    """FILE.py:NAME or package.module:NAME: an `nn.Module` class, or a function that returns one."""
    args: dict[str, JsonValue] = Field(default_factory=dict)
    dino: bool = False
    geometry: Literal["depth", "normals", "none"] = "none"
    """These two are the class's `uses_dino` and `uses_geometry`, unless the recipe gives them."""

    _code: tuple[str, ...] = PrivateAttr(())

    @property
    def code(self) -> tuple[str, ...]:
        return self._code

    def _factory(self, code: Sequence[str]) -> Any:
        reference = locate(self.kind, code)
        factory = import_object(reference)
        # A checkpoint chooses the name and the arguments, so not just any function will do.
        home = import_source(split_reference(reference)[0]).__name__
        is_own = f"{getattr(factory, '__module__', '')}.".startswith(f"{home}.")
        if not is_own and not (isinstance(factory, type) and issubclass(factory, nn.Module)):
            raise CandleError(f"{reference} is neither an nn.Module nor a function defined there")
        return factory

    def with_code(self, code: Sequence[str]) -> Self:
        factory = self._factory(code)
        given = self.model_dump(exclude_unset=True)
        bound = self.parse(declared_needs(factory) | given, self.kind)
        bound._code = tuple(code)
        return bound

    def build(self, token_width: int, weights: object = None) -> nn.Module:
        factory = self._factory(self._code)
        arguments: dict[str, Any] = dict(self.args)
        if self.dino and "token_width" in inspect.signature(factory).parameters:
            arguments["token_width"] = token_width
        with blaming(f"cannot build {self.kind} from model.network.args"):
            network = factory(**arguments)
        if not isinstance(network, nn.Module):
            raise CandleError(f"{self.kind} gave a {type(network).__name__}, not an nn.Module")
        return network


@dataclass(frozen=True)
class BuiltNetwork:
    """The `NetworkSpec` of a module that exists already."""

    module: nn.Module

    @property
    def dino(self) -> bool:
        return bool(declared_needs(self.module)["dino"])

    @property
    def geometry(self) -> str:
        return str(declared_needs(self.module)["geometry"])

    def build(self, token_width: int, weights: object = None) -> nn.Module:
        return self.module
