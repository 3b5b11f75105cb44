"""What a user may choose about inference.

A field of `InferenceSettings` is a flag of `infer`, `evaluate` and `ensemble`, an argument of
`candle_cli.load`, a key of the run record and a part of `reproduce.sh`. To add one, declare it
here, and use it in `Pipeline`.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from candle_cli.imaging.sizes import parse_size
from candle_cli.runtime.settings import Settings, flag

MIN_TILE = 16
MAX_WORKING_SIDE = 16384

Mode = Literal["auto", "whole", "guided", "tiled", "tiled-plain", "resize"]
_Side = Annotated[int, Field(ge=MIN_TILE, le=MAX_WORKING_SIDE)]


class InferenceSettings(Settings):
    """The settings that change a result's pixels."""

    mode: Mode = flag(
        "auto", "guided and resize run the network on a downscaled image; whole and tiled do not."
    )
    tile: int | None = flag(
        None, "Tile side in the tiled modes. By default, the checkpoint's.", ge=MIN_TILE
    )
    overlap: int | None = flag(None, "Tile overlap. By default, an eighth of the tile.", ge=0)
    tta: Literal["auto", "none", "shifts", "flips", "d4"] = flag(
        "auto",
        "Average over 4 shifts, 4 flips, or 8 flips and rotations. auto is the checkpoint's.",
    )
    precision: Literal["auto", "fp32", "bf16", "fp16"] = flag(
        "auto", "auto is mixed precision for a built-in network on CUDA, and otherwise fp32."
    )
    working_size: tuple[_Side, _Side] | Literal["native"] | None = flag(
        None,
        "The size to downscale an image to, for the network. By default, the checkpoint's.",
        metavar="WxH|native",
    )
    strength: float = flag(
        1.0, "How much of the change to apply. 0 changes nothing.", metavar="0..1", ge=0, le=1
    )
    keep: tuple[Literal["exposure", "white-balance", "shadows"], ...] = flag(
        (), "What to leave as it was.", metavar="exposure|white-balance|shadows"
    )

    def choose_tta(self, checkpoints_tta: str) -> str:
        """The modes that run the network at full size are slow, so there `auto` means none."""
        if self.tta != "auto":
            return self.tta
        return checkpoints_tta if self.mode in ("auto", "guided", "resize") else "none"

    @field_validator("keep", mode="before")
    @classmethod
    def _split_at_commas(cls, given: Any) -> Any:
        if not isinstance(given, str | list | tuple | set):
            return given
        texts = [given] if isinstance(given, str) else map(str, given)
        return sorted({word.strip() for text in texts for word in text.split(",")})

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


class FileSettings(Settings):
    """How `infer` and `ensemble` store their results."""

    format: Literal["png", "jpg", "tiff", "webp", "heic", "same"] = flag(
        "png", "The results' file type. same is that of each input."
    )
    bit_depth: Literal[8, 16] | None = flag(None, "Bits in each channel. By default, the input's.")
    quality: int | None = flag(
        None, "For lossy formats, from 1 to 100. By default, 95.", ge=1, le=100
    )

    @model_validator(mode="after")
    def _check_depth(self) -> Self:
        if (self.format, self.bit_depth) == ("jpg", 16):
            raise ValueError("JPEG holds 8 bits; use png or tiff")
        return self


def as_flags(values: Mapping[str, Any]) -> list[str]:
    """Spell values that are not the defaults as flags. A list repeats its flag."""
    words = []
    for key, value in values.items():
        name = key.replace("_", "-")
        for each in value if isinstance(value, list) else [value]:
            if isinstance(each, bool):
                words.append(f"--{name}" if each else f"--no-{name}")
            elif isinstance(each, tuple):  # A size, or several words.
                joined = ("x" if key == "working_size" else ",").join(map(str, each))
                words += [f"--{name}", joined] if each else []
            elif each is not None:
                words += [f"--{name}", str(each)]
    return words
