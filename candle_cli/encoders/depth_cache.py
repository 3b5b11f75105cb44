from candle_cli.encoders.depth import cached_depth_maps  # noqa: F401  FORWARD
