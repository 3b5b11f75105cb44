"""The file that marks a folder as synthetic, and says how it was made."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from candle_cli.data.manifest import SYNTHETIC_MARKER, SYNTHETIC_SHEET, Marker
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import shrink
from candle_cli.imaging.io import IMAGE_SUFFIXES, read_image, write_image
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import find_files, fingerprint, is_hidden, write_bytes
from candle_cli.storage.output_folder import OutputFolder, claim_folder

_VERSION_1_PICTURE = re.compile(r"(input|gt)/\d{4,}(_\d+)?\.png")

_SHEET_PAIRS = 12

PAIRS = Path(__file__).parent / "demo_pairs"

_VERSION_1_MARK = ".candle-demo"
_VERSION_1_FILES = (
    _VERSION_1_MARK,
    "photos/train/rocket.png",
    "photos/train/immunohistochemistry.png",
    "photos/val/motorcycle.png",
    "photos/val/chelsea.png",
    "photos/test/astronaut.png",
    "photos/test/coffee.png",
)


@contextmanager
def synthetic_folder(
    output: Path, inputs: list[Path], mark: Marker, progress: Progress
) -> Iterator[OutputFolder]:
    """Claim a folder that holds no images, or those that the same command and settings left."""
    with claim_folder(output, mark.command, inputs, progress=progress) as folder:
        path = output / SYNTHETIC_MARKER
        earlier = Marker.read(path) if path.is_file() else None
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
            folder.adopt([*pictures, SYNTHETIC_MARKER, SYNTHETIC_SHEET])
        yield folder


def write_sheet(folder: OutputFolder, pairs: Sequence[tuple[str, str]]) -> None:
    """`pairs` holds the names of an input and its truth."""
    names = [name for pair in pairs[:_SHEET_PAIRS] for name in pair]
    pictures = [shrink(read_image(folder.path / name), 256) for name in names]
    if pictures:
        rows = [pictures[start : start + 6] for start in range(0, len(pictures), 6)]
        with folder.writing(SYNTHETIC_SHEET) as path:
            write_image(path, contact_sheet(rows, (("input", "truth") * 3)[: len(rows[0])]))


@contextmanager
def demo_folder(output: Path) -> Iterator[None]:
    """Hold a folder that is empty or an earlier demo's, with the shipped pairs in `photos/`."""
    files = {
        f"photos/{path.relative_to(PAIRS).as_posix()}": path
        for path in sorted(PAIRS.rglob("*"))
        if path.is_file()
    }
    with claim_folder(output, "demo") as folder:
        if (output / _VERSION_1_MARK).exists():
            folder.adopt(_VERSION_1_FILES)
        elif not folder.earlier and not all(is_hidden(path.name) for path in output.iterdir()):
            raise CandleError(
                f"{output} is not empty, and the demo writes many files; choose a new folder"
            )
        for name in folder.begin({}, {name: fingerprint(path) for name, path in files.items()}):
            with folder.writing(name) as path:
                write_bytes(path, files[name].read_bytes())
        folder.finish()  # Each later step keeps a record of its own.
        yield
