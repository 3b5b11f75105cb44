"""The record that a submission's zip carries, so that it can be checked like its folder.

A further file could upset the challenge's scorer. So the record is cut into pieces, and each entry
of the zip holds one in its "extra" field, which other programs skip.
"""

import struct
import zlib
from zipfile import ZipFile

from pydantic import Field

from candle_cli.runtime.settings import Stored
from candle_cli.storage.files import to_json
from candle_cli.storage.records import ImageRecord, Lineage

_FIELD_ID = b"cn"
_MAX_PIECE = 60_000
_MAX_TEXT = 10**8


class ZipRecord(Stored, Lineage):
    images: dict[str, ImageRecord] = Field(default_factory=dict)
    """For each entry, the name and the hashes of its input."""

    def extra_fields(self, count: int) -> list[bytes]:
        """The extra field of each of `count` entries."""
        data = zlib.compress(to_json(self.model_dump()).encode())
        if len(data) > count * _MAX_PIECE and (self.trained_on or self.trained_inputs):
            # There is room for about 7,000 training images in each entry.
            fewer = self.model_copy(update={"trained_on": (), "trained_inputs": ()})
            return fewer.extra_fields(count)
        pieces = (data[n * _MAX_PIECE : (n + 1) * _MAX_PIECE] for n in range(count))
        return [piece and _FIELD_ID + struct.pack("<H", len(piece)) + piece for piece in pieces]

    @classmethod
    def read_in(cls, archive: ZipFile) -> "ZipRecord | None":
        """None if another tool has written or rewritten the zip."""
        fields = (entry.extra for entry in archive.infolist())
        data = b"".join(field[4:] for field in fields if field.startswith(_FIELD_ID))
        unpacker = zlib.decompressobj()
        try:
            text = unpacker.decompress(data, _MAX_TEXT).decode()
        except (zlib.error, UnicodeDecodeError):
            return None
        return cls.from_json(text, archive.filename) if unpacker.eof else None
