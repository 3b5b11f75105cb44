from candle_cli.imaging.files import (
    MAX_ENTRY_BYTES,  # noqa: F401  FORWARD
    MAX_ZIP_BYTES,  # noqa: F401  FORWARD
    MAX_ZIP_ENTRIES,  # noqa: F401  FORWARD
    open_zip,  # noqa: F401  FORWARD
    read_entry,  # noqa: F401  FORWARD
)
from candle_cli.imaging.files import ImageFile as Picture  # noqa: F401  FORWARD
from candle_cli.imaging.files import list_images as folder_pictures  # noqa: F401  FORWARD
from candle_cli.imaging.files import open_images as open_pictures  # noqa: F401  FORWARD
