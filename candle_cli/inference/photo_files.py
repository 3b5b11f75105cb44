"""From a photo's file to its result's file, in the format and the depth that the user chose."""

import mimetypes
from collections.abc import Iterable
from pathlib import Path, PurePath

import numpy as np
from numpy.typing import DTypeLike

from candle_cli.errors import CandleError
from candle_cli.imaging.reading import IMAGE_SUFFIXES
from candle_cli.imaging.writing import FORMATS
from candle_cli.inference.settings import FileSettings
from candle_cli.storage.output_file import OutputFile

_NEAREST_WRITABLE = {".mpo": ".jpg", ".pgm": ".ppm"}


def result_name(name: PurePath, files: FileSettings) -> str:
    """The name of the result of the input `name`."""
    if files.format != "same":
        _check_settings(f".{files.format}", files)
        return name.with_suffix(f".{files.format}").as_posix()
    if name.suffix.lower() in FORMATS:
        return name.as_posix()
    return name.with_suffix(_NEAREST_WRITABLE.get(name.suffix.lower(), ".png")).as_posix()


def result_dtype(name: str, files: FileSettings, *, is_input_deep: bool) -> DTypeLike:
    is_deep = is_input_deep if files.bit_depth is None else files.bit_depth == 16
    return np.uint16 if is_deep and FORMATS[PurePath(name).suffix.lower()].is_deep else np.uint8


def names_a_file(output: Path) -> bool:
    """Whether `-o` is one image, and not a folder."""
    kind = mimetypes.guess_type(output.name)[0] or ""
    is_image = output.suffix.lower() in IMAGE_SUFFIXES or kind.startswith("image/")
    return is_image and not output.is_dir()


def claim_result(
    target: Path, inputs: Iterable[Path], files: FileSettings, *, overwrite: bool
) -> OutputFile:
    """Check that one result may be written to `target`, whose suffix chooses the format."""
    if not (kind := FORMATS.get(suffix := target.suffix.lower())):
        raise CandleError(f"cannot write {target}; end its name in one of {', '.join(FORMATS)}")
    if files.format not in ("png", "same") and FORMATS[f".{files.format}"] is not kind:
        raise CandleError(f"{target} is a {kind.name} file; leave out --format {files.format}")
    _check_settings(suffix, files)
    return OutputFile.claim(target, "infer", overwrite=overwrite, inputs=inputs)


def _check_settings(suffix: str, files: FileSettings) -> None:
    kind = FORMATS[suffix]
    if files.bit_depth == 16 and not kind.is_deep:
        raise CandleError(f"{kind.name} holds 8 bits; use png or tiff")
    if files.quality and not kind.is_lossy:
        raise CandleError(f"{kind.name} is lossless, so it has no quality; use jpg, webp or heic")
