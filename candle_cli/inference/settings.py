"""What a user may choose about inference. Each field is the `infer` flag of the same name."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeInt, field_validator, model_validator

from candle_cli.imaging.sizes import parse_size
from candle_cli.runtime.settings import Settings

MIN_TILE = 16
MAX_WORKING_SIDE = 16384

Mode = Literal["auto", "whole", "guided", "tiled", "tiled-plain", "resize"]
MODES: tuple[str, ...] = get_args(Mode)
_Side = Annotated[int, Field(ge=MIN_TILE, le=MAX_WORKING_SIDE)]


class InferenceSettings(Settings):
    mode: Mode = "auto"
    tile: int | None = Field(default=None, ge=MIN_TILE)
    """By default, the checkpoint's."""
    overlap: NonNegativeInt | None = None
    """By default, an eighth of the tile."""
    tta: Literal["none", "flips", "d4"] = "none"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    working_size: tuple[_Side, _Side] | Literal["native"] | None = None
    """Width and height, also written as `1536x1024`, or `native`. By default, the checkpoint's."""

    @field_validator("working_size", mode="before")
    @classmethod
    def _parse_size(cls, size: Any) -> Any:
        if isinstance(size, str) and size != "native":
            return parse_size(size, MIN_TILE, MAX_WORKING_SIDE)
        return size

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.tile and self.overlap and 2 * self.overlap > self.tile:
            raise ValueError(
                f"an overlap of {self.overlap} is more than half of the tile, {self.tile}"
            )
        return self

    def document(self) -> dict[str, Any]:
        # Run records store this dict, and have `working_size` only if the user chose one.
        return self.model_dump(mode="json", exclude=None if self.working_size else {"working_size"})


def as_flags(settings: Mapping[str, Any]) -> list[str]:
    """Spell settings as flags of `candle infer`. None is left out, and a list repeats its flag."""
    words = []
    for key, value in settings.items():
        if key == "working_size" and isinstance(value, list | tuple):
            value = "x".join(map(str, value))
        for each in value if isinstance(value, list) else [value]:
            if each is not None:
                words += [f"--{key.replace('_', '-')}", str(each)]
    return words
