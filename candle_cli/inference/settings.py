"""What a user may choose about inference."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, model_validator

from candle_cli.runtime.schema import Settings

MIN_TILE = 16


class InferenceSettings(Settings):
    mode: Literal["auto", "guided", "tiled"] = "auto"
    tile: int | None = Field(default=None, ge=MIN_TILE)
    """By default, the checkpoint's."""
    overlap: NonNegativeInt | None = None
    """By default, an eighth of the tile."""
    tta: Literal["none", "flips", "d4"] = "none"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"

    @model_validator(mode="after")
    def _check_overlap(self) -> Self:
        if self.tile and self.overlap and 2 * self.overlap > self.tile:
            raise ValueError(
                f"an overlap of {self.overlap} is more than half of the tile, {self.tile}"
            )
        return self
