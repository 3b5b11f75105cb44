from candle_cli.imaging.color import (
    brightest_channel,  # noqa: F401  FORWARD
    brightness,  # noqa: F401  FORWARD
    luma,  # noqa: F401  FORWARD
    mean_saturation,  # noqa: F401  FORWARD
    to_linear,  # noqa: F401  FORWARD
    to_srgb,  # noqa: F401  FORWARD
)
