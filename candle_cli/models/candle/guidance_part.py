"""`model.network.guidance`: the built-in names, and the contract that any guidance must keep."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import model_validator
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.models.candle.dog import DOG
from candle_cli.models.candle.guidance import (
    Guidance,
    InputConcatenation,
    NoGuidance,
    NormalQueries,
    QueryFusion,
    ValueFusion,
)
from candle_cli.models.contract import declared_needs
from candle_cli.models.parts import ModelPart


class GuidancePart(ModelPart):
    built_in: ClassVar = {
        "dog": DOG,
        "query": QueryFusion,
        "value": ValueFusion,
        "concat": InputConcatenation,
        "normals": NormalQueries,
        "none": NoGuidance,
    }

    @model_validator(mode="before")
    @classmethod
    def _add_built_in_needs(cls, given: Any) -> Any:
        table = {"kind": given} if isinstance(given, str) else given
        known = isinstance(table, dict) and cls.built_in.get(str(table.get("kind")))
        return table | declared_needs(known) if known else table

    def needs(self, factory: Any) -> dict[str, Any]:
        is_class = isinstance(factory, type) and issubclass(factory, Guidance)
        return declared_needs(factory if is_class else Guidance)

    def build(self, **offered: Any) -> Guidance:
        guidance = self.build_module(**offered)
        if not isinstance(guidance, Guidance):
            raise CandleError(f"{self.kind} must be a subclass of candle_cli.nn.Guidance")
        methods = ("at_input", "guides", "after_level")
        overridden = [m for m in methods if getattr(type(guidance), m) is not getattr(Guidance, m)]
        if guidance.uses_dino and not overridden:
            raise CandleError(
                f"{self.kind} would change nothing; it must define after_level(level, features, "
                "priors), at_input or guides. candle does not call its forward"
            )
        if "guides" in overridden and guidance.steers not in ("query", "value"):
            raise CandleError(
                f'{self.kind} defines guides, so it needs steers = "query" or "value"'
            )
        return guidance


def checked(guidance: Guidance, method: str, returned: Any, shape: Sequence[int]) -> Tensor:
    """What a method returned, if it has the shape. A batch of tiles may share one guide."""
    fits = isinstance(returned, Tensor) and tuple(returned.shape[1:]) == tuple(shape[1:])
    if fits and (returned.shape[0] == shape[0] or (method == "guides" and returned.shape[0] == 1)):
        return returned
    found = tuple(returned.shape) if isinstance(returned, Tensor) else type(returned).__name__
    raise CandleError(
        f"{_place(guidance, method)} returned {found}, and must return the shape {tuple(shape)}"
    )


def checked_list(guidance: Guidance, returned: Any, count: int) -> Sequence[Any]:
    if isinstance(returned, list | tuple) and len(returned) == count:
        return returned
    raise CandleError(f"{_place(guidance, 'guides')} must return a list of {count} maps")


def _place(guidance: Guidance, method: str) -> str:
    file = inspect.getfile(getattr(type(guidance), method))
    return f"{type(guidance).__name__}.{method} in {file}"
