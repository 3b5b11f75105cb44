"""The file that marks a folder as synthetic, and says how it was made."""

from pathlib import Path
from typing import Any

from candle_cli.data.manifest import SYNTHETIC_MARK
from candle_cli.errors import CandleError
from candle_cli.imaging.images import IMAGE_SUFFIXES
from candle_cli.runtime.files import find_files, make_output_folder
from candle_cli.runtime.schema import Stored


class Mark(Stored):
    command: str
    settings: dict[str, Any]


def claim_folder(output: Path, source: Path, mark: Mark) -> None:
    """Take a folder that is new, or that the same command left. Its files can then be kept."""
    make_output_folder(output, apart_from=[source])
    path = output / SYNTHETIC_MARK
    is_ours = path.is_file() and Mark.read(path) == mark
    if not is_ours and find_files(output, IMAGE_SUFFIXES):
        raise CandleError(
            f"{output} holds images from other data or settings; choose an empty folder"
        )
    mark.write(path)
