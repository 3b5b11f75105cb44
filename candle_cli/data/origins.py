from candle_cli.data.pairs import (
    fingerprint,  # noqa: F401  FORWARD
    native_pairs,  # noqa: F401  FORWARD
    origin_of,  # noqa: F401  FORWARD
    without_held_out,  # noqa: F401  FORWARD
)
