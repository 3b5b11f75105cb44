"""The shading file: a rendered scene's light and geometry, stored so that it can be repainted."""

import io
import zipfile
import zlib
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image
from candle_cli.runtime.settings import check_format
from candle_cli.storage.files import write_bytes

FOLDER = "shading"
FORMAT_VERSION = 1
BACKDROPS = 2
"""The number of background objects. They come first: the table, then the wall."""


@dataclass(frozen=True)
class Shading:
    """All arrays are 8-bit. Light is stored as its square root, for precision in the shadows."""

    diffuse: Image
    """Lamps×H×W."""
    specular: Image
    """Lamps×H×W."""
    ambient: Image
    """H×W: the shading under an even white sky."""
    albedo: Image
    """H×W×3 sRGB: the scans' own colours, and black elsewhere."""
    label: Image
    """H×W: which part each pixel shows. 0 is the table, and 1 the wall."""
    uv: Image
    """H×W×2: each pixel's texture coordinates in a print."""
    scanned: Image
    """For each label, whether `albedo` holds its colours."""
    prints: Image
    """N×h×w×3: sRGB textures to paint with."""

    @property
    def nbytes(self) -> int:
        return sum(getattr(self, field.name).nbytes for field in fields(self))

    def cropped(self, rows: slice, columns: slice) -> "Shading":
        lamps = {name: getattr(self, name)[:, rows, columns] for name in ("diffuse", "specular")}
        maps = ("ambient", "albedo", "label", "uv")
        return replace(self, **lamps, **{name: getattr(self, name)[rows, columns] for name in maps})

    def write(self, path: Path) -> None:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, format_version=FORMAT_VERSION, **vars(self))
        write_bytes(path, buffer.getbuffer())

    @classmethod
    def read(cls, path: Path) -> "Shading":
        try:
            with path.open("rb") as file, np.load(file) as arrays:
                check_format(int(arrays["format_version"]), FORMAT_VERSION, path)
                return cls(**{field.name: arrays[field.name] for field in fields(cls)})
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise CandleError(f"{path} is damaged; delete it, and render again") from error


def encode_light(light: Image) -> Image:
    """Encode linear light from 0 to 1 for storage."""
    return np.rint(255 * np.sqrt(np.clip(light, 0, 1))).astype(np.uint8)


def decode_light(stored: Image) -> Image:
    return np.square(stored * np.float32(1 / 255))
