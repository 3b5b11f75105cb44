from candle_cli.encoders.depth import (
    FIELD_OF_VIEW,  # noqa: F401  FORWARD
    DepthConfig,  # noqa: F401  FORWARD
    DepthEstimator,  # noqa: F401  FORWARD
    geometry_from_depth,  # noqa: F401  FORWARD
    read_geometry,  # noqa: F401  FORWARD
)
