"""The output folders of `synth`, `render` and `demo`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from candle_cli.data.manifest import SYNTHETIC_MARKER, SYNTHETIC_SHEET, Marker
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import shrink
from candle_cli.imaging.reading import IMAGE_SUFFIXES, read_image
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.imaging.writing import write_image
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import find_files, is_hidden, write_bytes
from candle_cli.storage.hashing import joined_hashes
from candle_cli.storage.output_folder import OutputFolder, lock_folder
from candle_cli.version import __version__

_SHEET_PAIRS = 12

PAIRS = Path(__file__).parent / "demo_pairs"


@contextmanager
def synthetic_folder(
    output: Path, inputs: list[Path], marker: Marker, progress: Progress
) -> Iterator[OutputFolder]:
    """Lock the output folder. Any images in it must be from the same command and settings."""
    with lock_folder(output, marker.command, inputs, progress=progress) as folder:
        path = output / SYNTHETIC_MARKER
        earlier = Marker.read(path) if path.is_file() else None
        is_ours = (
            earlier is not None
            and earlier.command == marker.command
            and all(earlier.settings.get(key, own) == own for key, own in marker.settings.items())
        )
        if not is_ours and find_files(output, IMAGE_SUFFIXES):
            raise CandleError(
                f"{output} holds images from other data or settings; choose an empty folder"
            )
        yield folder


def begin_synthesis(
    folder: OutputFolder, marker: Marker, planned: dict[str, str | None]
) -> set[str]:
    """The files still to make. Another release draws other images from a seed, so it redoes all."""
    return set(folder.begin(marker.settings | {"candle": __version__}, planned))


def write_sheet(folder: OutputFolder, pairs: Sequence[tuple[str, str]]) -> None:
    """Write a contact sheet of the first pairs, which are given as (input, ground truth) names."""
    names = [name for pair in pairs[:_SHEET_PAIRS] for name in pair]
    images = [shrink(read_image(folder.location(name)), 256) for name in names]
    if images:
        rows = [images[start : start + 6] for start in range(0, len(images), 6)]
        with folder.writing(SYNTHETIC_SHEET) as path:
            write_image(path, contact_sheet(rows, (("input", "ground truth") * 3)[: len(rows[0])]))


@contextmanager
def demo_folder(output: Path) -> Iterator[None]:
    """Lock a folder that is empty or an earlier demo's, and copy the bundled pairs to `photos/`."""
    files = {
        f"photos/{path.relative_to(PAIRS).as_posix()}": path
        for path in sorted(PAIRS.rglob("*"))
        if path.is_file()
    }
    with lock_folder(output, "demo") as folder:
        is_empty = all(is_hidden(path.name) for path in output.iterdir())
        if not (is_empty or folder.earlier or folder.files):
            raise CandleError(
                f"{output} is not empty, and the demo writes many files; choose a new folder"
            )
        for name in folder.begin({}, {name: joined_hashes(path) for name, path in files.items()}):
            with folder.writing(name) as path:
                write_bytes(path, files[name].read_bytes())
        folder.finish()  # Each later step keeps a record of its own.
        yield
