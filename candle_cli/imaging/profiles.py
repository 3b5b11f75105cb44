from candle_cli.imaging.color import profile_clash  # noqa: F401  FORWARD
