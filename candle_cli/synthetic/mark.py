"""The file that marks a folder as synthetic, and says how it was made."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import Field

from candle_cli.data.manifest import SYNTHETIC_MARK, SYNTHETIC_SHEET
from candle_cli.errors import CandleError
from candle_cli.imaging.io import IMAGE_SUFFIXES
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.settings import Settings, Stored
from candle_cli.storage.files import find_files
from candle_cli.storage.output_folder import OutputFolder, claim_folder

_VERSION_1_PICTURE = re.compile(r"(input|gt)/\d{4,}(_\d+)?\.png")


class Origin(Settings):
    scene: str
    truth: str
    """The fingerprint of the source's truth, by which training knows the scene in another set."""


class Mark(Stored):
    format_version: int = 2
    command: str
    settings: dict[str, Any]
    origins: dict[str, Origin] = Field(default_factory=dict)
    """By the scene number that leads each pair's name."""


@contextmanager
def synthetic_folder(
    output: Path, inputs: list[Path], mark: Mark, progress: Progress
) -> Iterator[OutputFolder]:
    """Claim a folder that holds no images, or those that the same command and settings left."""
    with claim_folder(output, mark.command, inputs, progress=progress) as folder:
        path = output / SYNTHETIC_MARK
        earlier = Mark.read(path) if path.is_file() else None
        images = [
            file.relative_to(output).as_posix() for file in find_files(output, IMAGE_SUFFIXES)
        ]
        is_ours = (
            earlier is not None
            and earlier.command == mark.command
            and all(earlier.settings.get(key, own) == own for key, own in mark.settings.items())
        )
        if images and not is_ours:
            raise CandleError(
                f"{output} holds images from other data or settings; choose an empty folder"
            )
        if earlier:
            pictures = filter(_VERSION_1_PICTURE.fullmatch, images)
            folder.adopt([*pictures, SYNTHETIC_MARK, SYNTHETIC_SHEET])
        yield folder
