from candle_cli.models.external import (
    BuiltNetwork,  # noqa: F401  FORWARD
    CustomConfig,  # noqa: F401  FORWARD
)
