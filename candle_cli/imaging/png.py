"""A PNG's chunks, through Pillow. Pillow alone is slow to encode, and holds no 16-bit colour."""

import io
from collections.abc import Collection, Iterator
from typing import IO, Any

import PIL.Image
from PIL.PngImagePlugin import ChunkStream, PngImageFile, PngInfo, putchunk

from candle_cli.imaging.photo import Photo

_SIGNATURE_BYTES, _FIELD_BYTES = 8, 4
_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
COLOUR = (b"iCCP", b"sRGB", b"gAMA", b"cHRM", b"cICP")
_TAGS = (b"eXIf", b"pHYs", b"iTXt", b"tEXt", b"zTXt")


def _chunks(file: IO[bytes], kinds: Collection[bytes]) -> Iterator[tuple[bytes, bytes]]:
    """The signature, and then the kind and the whole bytes of each chunk of these kinds."""
    yield b"", file.read(_SIGNATURE_BYTES)
    stream, kind = ChunkStream(file), b""
    while kind != b"IEND":
        start = file.tell()
        kind, position, length = stream.read()
        end = position + length + _FIELD_BYTES
        if kind in kinds:
            file.seek(start)
            yield kind, file.read(end - start)
        file.seek(end)


def only_pixels(data: bytes, also: Collection[bytes] = ()) -> bytes:
    """The PNG without its EXIF, its text, or anything that was appended to it."""
    return b"".join(chunk for _, chunk in _chunks(io.BytesIO(data), (*_PIXELS, *also)))


def open_header(file: IO[bytes], name: str = "") -> PngImageFile:
    """Open a PNG without its pixels. Pillow would decode them to reach the tags that follow."""
    found = list(_chunks(file, (b"IHDR", b"PLTE", b"tRNS", *COLOUR, *_TAGS)))
    header = io.BytesIO()
    header.writelines(chunk for _, chunk in found)
    putchunk(header, b"IDAT")
    header.seek(0)
    opened = PngImageFile(header)
    if code_points := dict(found).get(b"cICP"):
        opened.info["code_points"] = tuple(code_points[2 * _FIELD_BYTES :][:2])
    return opened


def with_tags(data: bytes, photo: Photo) -> bytes:
    """Add the photo's profile and tags to a PNG. Pillow writes them for a 1×1 image."""
    if not (photo.profile or photo.tags):
        return data
    text, small = PngInfo(), io.BytesIO()
    if photo.tags.xmp:
        text.add_itxt("XML:com.adobe.xmp", photo.tags.xmp.decode(errors="replace"))
    options: dict[str, Any] = {"exif": photo.tags.exif, "dpi": photo.tags.dpi}
    PIL.Image.new("RGB", (1, 1)).save(
        small, "PNG", pnginfo=text, icc_profile=photo.profile, **options
    )
    small.seek(0)
    _, *tags = (chunk for _, chunk in _chunks(small, (*COLOUR, *_TAGS)))
    chunks = _chunks(io.BytesIO(data), [b"IHDR"])
    start = next(chunks)[1] + next(chunks)[1]
    return b"".join([start, *tags, memoryview(data)[len(start) :]])
