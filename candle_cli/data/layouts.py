from candle_cli.data.dataset import (
    VALIDATION_SHARE,  # noqa: F401  FORWARD
    find_data_set,  # noqa: F401  FORWARD
)
