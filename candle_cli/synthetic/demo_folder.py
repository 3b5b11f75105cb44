"""The demo's folder, and the rendered table-tops that it starts from."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from candle_cli.errors import CandleError
from candle_cli.storage.files import fingerprint, is_hidden, write_bytes
from candle_cli.storage.output_folder import claim_folder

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
