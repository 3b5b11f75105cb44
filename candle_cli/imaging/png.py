"""A PNG's chunks, through Pillow. Pillow alone is slow to encode, and holds no 16-bit colour."""

import io
import struct
import zlib
from collections.abc import Collection, Iterator, Sequence
from typing import IO, Any

import PIL.Image
from PIL.PngImagePlugin import ChunkStream, PngImageFile, PngInfo, putchunk

from candle_cli.imaging.photo import Photo

_SIGNATURE_BYTES, _FIELD_BYTES = 8, 4
_MAX_PROFILE = 50_000_000
_KEYWORDS = (b"XML:com.adobe.xmp\0", b"Raw profile type exif\0", b"Raw profile type xmp\0")
_LAYOUT = (b"IHDR", b"PLTE", b"tRNS")
_PIXELS = (*_LAYOUT, b"IDAT", b"IEND")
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
    """Open a PNG without its pixels. Pillow would decode them to reach the tags that follow.

    Pillow refuses a whole file for one damaged tag, so each tag is opened by itself.
    """
    found = list(_chunks(file, (*_LAYOUT, *COLOUR, *_TAGS)))
    layout = [chunk for kind, chunk in found if not kind or kind in _LAYOUT]
    opened = _open(layout)
    for kind, chunk in found:
        content = chunk[2 * _FIELD_BYTES : -_FIELD_BYTES]
        try:
            if kind == b"cICP":
                opened.info["code_points"] = content[0], content[1]
            elif kind == b"iCCP":  # Pillow's limit of 1 MB is too low for some profiles.
                packed = content.partition(b"\0\0")[2]
                opened.info["icc_profile"] = zlib.decompressobj().decompress(packed, _MAX_PROFILE)
            elif kind in (*COLOUR, b"eXIf", b"pHYs") or content.startswith(_KEYWORDS):
                opened.info.update(_open([*layout, chunk]).info)
        except (SyntaxError, ValueError, OSError, IndexError, struct.error, zlib.error):
            opened.info["damaged_chunk"] = kind.decode()
    if text := opened.info.get("Raw profile type xmp"):  # ImageMagick's, in hexadecimal.
        opened.info.setdefault("xmp", bytes.fromhex("".join(text.split()[2:])))
    return opened


def _open(chunks: Sequence[bytes]) -> PngImageFile:
    file = io.BytesIO()
    file.writelines(chunks)
    putchunk(file, b"IDAT")
    file.seek(0)
    return PngImageFile(file)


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
