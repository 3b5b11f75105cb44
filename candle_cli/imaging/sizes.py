"""Image sizes as (width, height). The command line imports this, so it needs no NumPy."""

import re
from typing import TypeAlias

Size: TypeAlias = tuple[int, int]
"""Width, then height."""
COST_SIZE = (128, 128)
"""The size at which the paper counts GMACs."""


def scaled_size(size: Size, scale: float) -> Size:
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def size_within_area(size: Size, limit: Size) -> Size:
    """The same aspect ratio, with no more pixels than `limit` has. It is never larger than `size`.

    A panorama's long side is at most 4 times that of `limit`.
    """
    by_area = (limit[0] * limit[1] / (size[0] * size[1])) ** 0.5
    return scaled_size(size, min(1, by_area, 4 * max(limit) / max(size)))


def format_size(size: Size) -> str:
    return f"{size[0]}×{size[1]}"


def parse_size(text: str, min_side: int = 16, max_side: int = 16384) -> Size:
    """Read a size such as `1024x768`. Raise ValueError if it is malformed or out of range."""
    match = re.fullmatch(r"([0-9]{1,5})\s*[xX×]\s*([0-9]{1,5})", text.strip())
    if not match or not all(min_side <= int(side) <= max_side for side in match.groups()):
        raise ValueError(f"write it like 1024x768, with sides from {min_side} to {max_side}")
    return int(match[1]), int(match[2])
