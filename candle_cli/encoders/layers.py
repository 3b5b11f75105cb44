from candle_cli.encoders.dino import (
    Layers,  # noqa: F401  FORWARD
    pooled,  # noqa: F401  FORWARD
)
