from candle_cli.imaging.arrays import downscale_to_area as overview_of  # noqa: F401  FORWARD
from candle_cli.imaging.arrays import to_working_size  # noqa: F401  FORWARD
