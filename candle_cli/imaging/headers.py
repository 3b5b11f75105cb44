"""What an image file says about itself, and the errors of a file that cannot be read."""

from dataclasses import dataclass
from typing import TypeAlias

from candle_cli.errors import CandleError

Size: TypeAlias = tuple[int, int]
"""Width, then height."""

MAX_PIXELS = 256_000_000
EXIF_ORIENTATION = 0x0112


@dataclass(frozen=True)
class Header:
    """Read without decoding. Decoding follows it, so the two cannot disagree."""

    size: Size
    """As displayed."""
    format: str
    mode: str
    """Pillow's name for the channels."""
    has_alpha: bool
    orientation: int
    profile: bytes | None
    """The ICC profile, if it still describes the pixels once they are RGB."""

    @classmethod
    def of_stored(
        cls,
        name: object,
        size: Size,
        kind: str,
        mode: str,
        *,
        has_alpha: bool,
        orientation: object,
        profile: object,
    ) -> "Header":
        """From the size as stored, and tags that may hold anything."""
        width, height = size
        if width * height > MAX_PIXELS:
            raise CandleError(
                f"{name} is {width}×{height}, over the limit of {MAX_PIXELS // 10**6} "
                "megapixels; shrink or split it"
            )
        if width * height <= 0:
            raise damaged(name)
        turn = int(orientation) if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
        icc = profile if isinstance(profile, bytes) and profile[16:20] == b"RGB " else None
        return cls((height, width) if turn > 4 else size, kind, mode, has_alpha, turn, icc)


def damaged(name: object) -> CandleError:
    return CandleError(f"cannot read {name}: it is cut off or damaged")


def unsupported(name: object, what: str) -> CandleError:
    return CandleError(
        f"cannot read {name}: {what}; convert it to an RGB PNG, TIFF or JPEG of 8 or 16 bits"
    )
