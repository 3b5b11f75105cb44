from candle_cli.models.external import SpandrelConfig  # noqa: F401  FORWARD
