"""An image file's header, and the errors for unreadable files. `reading` and `tiff` share them."""

from dataclasses import dataclass

from candle_cli.errors import CandleError
from candle_cli.imaging.sizes import Size

MAX_PIXELS = 256_000_000


@dataclass(frozen=True)
class Header:
    """What can be known about an image without decoding it. Decoding gives exactly this size."""

    size: Size
    """The size after the EXIF orientation is applied."""
    format: str
    mode: str
    """Pillow's name for the channels."""
    has_alpha: bool
    orientation: int
    is_deep: bool | None
    """Whether it has more than 8 bits. None if only decoding can tell."""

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
        is_deep: bool | None,
    ) -> "Header":
        """Build a header from the stored size. An invalid orientation is ignored."""
        width, height = size
        if width * height > MAX_PIXELS:
            raise CandleError(
                f"{name} is {width}×{height}, over the limit of {MAX_PIXELS // 10**6} "
                "megapixels; shrink or split it"
            )
        if width * height <= 0:
            raise damaged(name)
        valid = int(orientation) if isinstance(orientation, int) and 1 <= orientation <= 8 else 1
        return cls((height, width) if valid > 4 else size, kind, mode, has_alpha, valid, is_deep)


def damaged(name: object) -> CandleError:
    return CandleError(f"cannot read {name}: it is cut off or damaged")


def unsupported(name: object, what: str) -> CandleError:
    return CandleError(
        f"cannot read {name}: {what}; convert it to an RGB PNG, TIFF or JPEG of 8 or 16 bits"
    )
