from candle_cli.imaging.flips import (
    D4,  # noqa: F401  FORWARD
    FLIPS,  # noqa: F401  FORWARD
)
from candle_cli.imaging.flips import FlipRotation as Symmetry  # noqa: F401  FORWARD
