from candle_cli.imaging.files import (
    check_same_size,  # noqa: F401  FORWARD
    profile_note,  # noqa: F401  FORWARD
)
from candle_cli.imaging.sizes import format_size as describe  # noqa: F401  FORWARD
