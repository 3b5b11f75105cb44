from candle_cli.data.pairs import (
    native_pairs,  # noqa: F401  FORWARD
    origin_of,  # noqa: F401  FORWARD
    without_held_out,  # noqa: F401  FORWARD
)
from candle_cli.data.pairs import pairs_hash as fingerprint  # noqa: F401  TEMPORARY: use pairs_hash
