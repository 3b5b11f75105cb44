"""Reading image files: their headers, their photos, or only the sRGB pixels that a viewer shows."""

import io
import mimetypes
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import cv2
import imagecodecs
import numpy as np
import PIL.Image
from numpy.typing import NDArray
from PIL.ExifTags import Base

from candle_cli.errors import CandleError
from candle_cli.imaging import decoders, profiles, tiff
from candle_cli.imaging.arrays import Image, convert, size_of, to_float
from candle_cli.imaging.headers import Header, damaged, unsupported
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.sizes import Size
from candle_cli.imaging.tags import EXIF_ERRORS, Tags, pillows_complaints, says_adobe_rgb
from candle_cli.imaging.writing import FORMATS
from candle_cli.storage.files import find_files

READABLE = {*FORMATS, ".mpo", ".pgm"}
RAW = {".arw", ".cr2", ".cr3", ".dng", ".nef", ".nrw", ".orf", ".pef", ".raf", ".raw", ".rw2"}
# These are listed with the other images, so that the user gets an error and not a silent skip.
UNREADABLE = RAW | {".jxl", ".exr", ".hdr"}
IMAGE_SUFFIXES = READABLE | UNREADABLE

Info = Mapping[str, Any]
"""What a file says beside its pixels, under the keys of Pillow's `Image.info`."""


def find_images(folder: Path) -> list[Path]:
    """Every image below `folder`. Finding none is an error."""
    found = find_files(folder, IMAGE_SUFFIXES)
    if not found:
        raise CandleError(f"no images in {folder}; looked for PNG, JPEG, HEIC, TIFF and the like")
    return found


def read_header(data: bytes | Path, name: object = None) -> Header:
    """Read the header of a file, or of a file's bytes. Error messages call the file `name`."""
    name = data if name is None else name
    with _open_file(data, name) as file:
        return tiff.read_tiff_header(file, name) if tiff.is_tiff(file) else _open(file, name)[1]


def read_size(path: Path) -> Size:
    return read_header(path).size


def read_photo(path: Path, *, holds_colours: bool = True) -> Photo:
    with _open_file(path, path) as file:
        data = file.read()
    return decode_photo(data, path, holds_colours=holds_colours)


def read_image(path: Path) -> Image:
    """The sRGB pixels that a viewer shows, as uint8 or uint16."""
    return read_photo(path).shown()


def decode(data: bytes, name: object) -> Image:
    return decode_photo(data, name).shown()


def decode_photo(data: bytes, name: object, *, holds_colours: bool = True) -> Photo:
    """Decode a file's bytes. Error messages call the file `name`.

    The values of a mask or a depth map are not colours, so its profile and tags are not read.
    """
    with _open_file(data, name) as file:
        if tiff.is_tiff(file):
            samples, header, info, is_upright = tiff.decode_tiff(file, name)
        else:
            (opened, header), is_upright = _open(file, name), False
            info = opened.info | {"code_points": decoders.code_points(opened, data)}
            samples = decoders.decode_samples(opened, data)
        if samples.dtype not in (np.uint8, np.uint16):
            raise unsupported(name, f"it holds {samples.dtype} samples")
        samples = np.atleast_3d(samples if is_upright else _upright(samples, header.orientation))
        if size_of(samples) != header.size:
            raise damaged(name)
        return _as_photo(samples, header, info if holds_colours else {}, name)


@contextmanager
def _open_file(data: bytes | Path, name: object) -> Iterator[IO[bytes]]:
    """Yield the open file. Decoders' errors become `CandleError`s."""
    # Most RAW files are valid TIFFs, and would be read as their small preview image.
    if Path(str(name)).suffix.lower() in RAW:
        raise CandleError(f"{name} is a camera RAW file; develop it to a 16-bit TIFF or PNG first")
    try:
        with io.BytesIO(data) if isinstance(data, bytes) else data.open("rb") as file:
            yield file
    except (MemoryError, cv2.error) as error:
        if isinstance(error, cv2.error) and error.code != cv2.Error.StsNoMem:
            raise unsupported(name, f"OpenCV refuses it ({error.err})") from error
        raise CandleError(f"cannot read {name}: not enough memory for its pixels") from error
    except (OSError, EOFError, RuntimeError, *EXIF_ERRORS) as error:
        if cause := getattr(error, "strerror", None):
            raise CandleError(f"cannot read {name}: {cause}") from error
        if bits := re.search(r"cannot handle (\d+)-bit", str(error)):
            raise unsupported(name, f"it is a {bits[1]}-bit JPEG") from error
        raise damaged(name) from error


def _open(file: IO[bytes], name: object) -> tuple[Any, Header]:
    """Open any file but a TIFF."""
    if not (opener := decoders.find_opener(file)):
        if (mimetypes.guess_type(str(name))[0] or "").startswith("video/"):
            raise CandleError(f"{name} is a video; save its frames as images first")
        if Path(str(name)).suffix.lower() in UNREADABLE:
            raise unsupported(name, "there is no decoder for its format")
        raise CandleError(f"cannot read {name}: it is damaged, or not an image")
    with pillows_complaints():  # Damaged EXIF does not affect the pixels. `_read_tags` reports it.
        opened, orientation = opener(file, ""), None
        if opened.format in ("JPEG", "MPO") and opened.info.get("jfif_unit") not in (1, 2):
            opened.info.pop("dpi", None)  # Pillow has guessed it.
        with suppress(*EXIF_ERRORS):
            orientation = _exif_in(opened.info).get(Base.Orientation)
    return opened, Header.of_stored(
        name,
        opened.size,
        opened.format,
        opened.mode,
        has_alpha=opened.has_transparency_data,
        orientation=orientation,
        is_deep=decoders.is_deep(opened),
    )


def _exif_in(info: Info) -> PIL.Image.Exif:
    """Pillow would fill in XMP's orientation, which viewers ignore. So it sees only the EXIF."""
    if load := info.get("load_exif"):
        return load()
    bare = PIL.Image.Image()
    bare.info = {key: info[key] for key in ("exif", "Raw profile type exif") if info.get(key)}
    return bare.getexif()


def _upright(samples: NDArray[Any], orientation: int) -> NDArray[Any]:
    samples = np.ascontiguousarray(samples)
    if orientation > 4:
        samples = cv2.transpose(samples)
    axis = {2: 1, 3: -1, 4: 0, 6: 1, 7: -1, 8: 0}.get(orientation)
    return samples if axis is None else cv2.flip(samples, axis)


def _as_photo(samples: NDArray[Any], header: Header, info: Info, name: object) -> Photo:
    has_alpha = samples.shape[2] in ((5,) if header.mode == "CMYK" else (2, 4))
    colours, alpha = (samples[..., :-1], samples[..., -1].copy()) if has_alpha else (samples, None)
    if alpha is not None and (info.get("is_premultiplied") or header.mode in ("RGBa", "La")):
        shares = to_float(alpha)[..., None].clip(1e-6)
        colours = convert(to_float(colours) / shares, colours.dtype)

    tags, is_adobe_rgb, notes = _read_tags(info, header)
    if kind := info.get("damaged_chunk"):
        notes.append(f"its {kind} chunk is damaged, and is left out")
    profile = info.get("icc_profile")
    if colours.shape[2] != 3 and _is_profile_for(profile, colours.shape[2]):  # Grey or CMYK.
        return Photo(profiles.transform(colours, profile), alpha, profiles.srgb(), tags, (*notes,))
    # Editors also attach RGB profiles to grey images.
    if colours.shape[2] == 4 or not _is_profile_for(profile, 3):
        if "icc_profile" in info:
            notes.append("its colour profile is damaged, and is ignored, as viewers ignore it")
        profile = profiles.adobe_rgb() if is_adobe_rgb else _named_profile(info, name)
    colours = np.ascontiguousarray(_as_rgb(colours))
    if not profiles.can_transform(None, profile):  # A scanner's profile converts only one way.
        colours, profile = profiles.transform(colours, profile, profiles.wide()), profiles.wide()
    return Photo(colours, alpha, profile, tags, (*notes,))


def _is_profile_for(profile: object, channels: int) -> bool:
    is_given = isinstance(profile, bytes) and len(profile) > 0
    return is_given and profiles.can_transform(profile, None, channels)


def _as_rgb(colours: NDArray[Any]) -> Image:
    """Grey or CMYK as RGB, for a file that has no profile to say how."""
    if colours.shape[2] == 4:
        paper = to_float(~colours[..., :3]) * to_float(~colours[..., 3:])
        return convert(paper, colours.dtype)
    return colours.repeat(3, 2) if colours.shape[2] == 1 else colours


def _read_tags(info: Info, header: Header) -> tuple[Tags, bool, list[str]]:
    """The tags, whether they say Adobe RGB, and a note if they are damaged."""
    place = info, header.size, header.orientation > 4
    with pillows_complaints() as complaints:
        try:
            exif = _exif_in(info)
            tags, is_adobe_rgb = Tags.upright(exif, *place), says_adobe_rgb(exif)
        except (OSError, *EXIF_ERRORS):
            note = "its EXIF is damaged, and is left out"
            return Tags.upright(PIL.Image.Exif(), *place), False, [note]
    notes = ["its EXIF is damaged, so some of its tags may be left out"] if complaints else []
    return tags, is_adobe_rgb, notes


def _named_profile(info: Info, name: object) -> bytes | None:
    """The profile of a file that names its colours by numbers. None is sRGB."""
    if points := info.get("code_points"):
        try:
            return profiles.of_code_points(*points)
        except KeyError:
            kind = {16: "HDR (PQ)", 18: "HDR (HLG)"}.get(points[1], "an unusual colour space")
            raise CandleError(
                f"cannot read {name}: it is in {kind}, and has no ICC profile to convert it by; "
                "export it as an SDR image"
            ) from None
    if "srgb" in info or not info.get("gamma"):
        return None
    # Many programs write a gamma of 2.2 for sRGB's curve.
    gamma = None if abs(1 / info["gamma"] - 2.2) < 0.05 else 1 / info["gamma"]
    with suppress(imagecodecs.CmsError, ValueError):  # Viewers ignore impossible values too.
        return profiles.of_chromaticities(info.get("chromaticity"), gamma)
    return None
