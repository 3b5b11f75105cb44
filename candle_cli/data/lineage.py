from candle_cli.data.dataset import is_synthetic  # noqa: F401  FORWARD
