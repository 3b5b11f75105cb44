"""The parts that a recipe names: the network, its guidance, the refiner, losses and augmentation.

Each has a `kind`, which is a built-in name or FILE.py:NAME, and `args` for that class or function.
"""

import inspect
from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import Any, ClassVar, Self

from pydantic import Field, JsonValue, model_serializer, model_validator

from candle_cli.errors import CandleError
from candle_cli.runtime.settings import Settings
from candle_cli.runtime.user_code import (
    UserCode,
    is_reference,
    open_source,
    split_reference,
    user_code_errors,
)


class Part(Settings):
    """A part is read from its name or from a table. A built-in one is stored as its name."""

    kind: str
    args: dict[str, JsonValue] = Field(default_factory=dict)

    built_in: ClassVar[Mapping[str, Any]] = {}
    """The class or function of each built-in name."""

    @model_validator(mode="before")
    @classmethod
    def _accept_name(cls, given: Any) -> Any:
        return {"kind": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.is_own and not is_reference(self.reference):
            raise ValueError(f"{self.kind} is not {', '.join(self.built_in)} or FILE.py:NAME")
        return self

    @model_serializer(mode="wrap")
    def _as_stored(self, as_table: Callable[[Self], Any]) -> Any:
        if self.is_own:
            return as_table(self)
        return {"kind": self.kind, "args": self.args} if self.args else self.kind

    @property
    def is_own(self) -> bool:
        """Whether its code is the user's."""
        return self.kind not in self.built_in

    @property
    def reference(self) -> str:
        return self.kind

    @property
    def user_code(self) -> UserCode:
        return open_source(split_reference(self.reference)[0])

    def find(self) -> Any:
        """The class or function that `kind` names."""
        if not self.is_own:
            return self.built_in[self.kind]
        return self.user_code.get(split_reference(self.reference)[1])

    def find_to_call(self) -> Any:
        """The same, if it is safe to call with `args`.

        A checkpoint chooses the name and the arguments. So that it cannot call an imported function
        such as `os.system`, the name must be an `nn.Module`, or be defined in the user's own code.
        """
        from torch import nn

        found = self.find()
        if not self.is_own or (isinstance(found, type) and issubclass(found, nn.Module)):
            return found
        code, name = self.user_code, split_reference(self.reference)[1]
        if not f"{getattr(found, '__module__', '')}.".startswith(f"{code.load().__name__}."):
            raise CandleError(
                f"{code.source}:{name} is neither an nn.Module nor a function defined there"
            )
        return found

    def as_function(self) -> Any:
        """An instance of the class with `args`, or the function with `args` bound to it."""
        found = self.find_to_call() if self.args else self.find()
        if isinstance(found, type):
            with user_code_errors(f"cannot build {self.kind} from its args"):
                return found(**self.args)
        return update_wrapper(partial(found, **self.args), found) if self.args else found


def asked_for(factory: Any, offered: Mapping[str, Any]) -> dict[str, Any]:
    """The values of `offered` that a class or function names among its parameters."""
    if not offered:
        return {}
    parameters = inspect.signature(factory).parameters
    return {name: value for name, value in offered.items() if name in parameters}
