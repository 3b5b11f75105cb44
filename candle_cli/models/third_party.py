from candle_cli.models.external import (
    SpandrelConfig,  # noqa: F401  FORWARD
    SpandrelNetwork,  # noqa: F401  FORWARD
    detect,  # noqa: F401  FORWARD
    load_descriptor,  # noqa: F401  FORWARD
)
