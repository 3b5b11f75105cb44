"""What the leaderboard's scorer needs of the images. Packaging and checking share these rules."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from candle_cli.data.results import select_role
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.files import list_images
from candle_cli.imaging.headers import Header
from candle_cli.imaging.sizes import Size, format_size

_MODES = {
    "1": "grey",
    "L": "grey",
    "LA": "grey",
    "I": "grey",
    "I;16": "grey",
    "P": "palette",
    "CMYK": "CMYK",
}
CODALAB_BYTES = 300 * 10**6
CODABENCH_BYTES = 10**9


def departures(header: Header, image: Image) -> list[str]:
    """The ways in which a file is not a plain 8-bit RGB PNG."""
    found = {
        header.format: header.format != "PNG",
        "16-bit": image.dtype != np.uint8,
        _MODES.get(header.mode, header.mode): header.mode not in ("RGB", "RGBA"),
        "alpha": header.has_alpha,
        "EXIF-rotated": header.orientation in range(2, 9),
    }
    return [name for name, holds in found.items() if holds]


def expected_sizes(inputs: Path) -> dict[str, Size]:
    """The name and size that each input's result must have."""
    sizes: dict[str, Size] = {}
    for picture in select_role("input", list_images(inputs)):
        name = f"{picture.name.stem}.png"
        if name in sizes:
            raise CandleError(
                f"two images in {inputs} are named {picture.name.stem}, and a zip has no folders"
            )
        sizes[name] = picture.header().size
    return sizes


def name_problems(names: Collection[str], expected: Mapping[str, Size]) -> list[str]:
    problems = []
    if len(names) != len(expected):
        problems.append(
            f"there are {counted(len(names), 'image')} for {counted(len(expected), 'input')}"
        )
    if missing := [name for name in expected if name not in names]:
        problems.append(f"missing: {name_some(missing, 20)}")
    if extra := [name for name in names if name not in expected]:
        problems.append(
            f"not named as any input, so the scorer would mis-pair: {name_some(extra, 20)}"
        )
    return problems


def size_problems(name: str, size: Size, expected: Mapping[str, Size]) -> list[str]:
    due = expected.get(name, size)
    return (
        []
        if size == due
        else [f"{name} is {format_size(size)}, but its input is {format_size(due)}"]
    )


def size_warnings(byte_count: int) -> list[str]:
    if byte_count <= CODALAB_BYTES:
        return []
    return [
        f"the zip is {byte_count / 10**6:.0f} MB; CodaLab's default limit is "
        f"{CODALAB_BYTES // 10**6} MB, and zips over about {CODABENCH_BYTES // 10**9} GB have "
        "hung or scored zero on Codabench"
    ]
