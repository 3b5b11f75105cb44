from candle_cli.data.guess.names import fold_case as plain  # noqa: F401  FORWARD
from candle_cli.data.guess.names import (
    role_of,  # noqa: F401  FORWARD
    split_of,  # noqa: F401  FORWARD
)
