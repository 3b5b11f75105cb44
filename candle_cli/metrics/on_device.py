from candle_cli.metrics.torch_metrics import ON_DEVICE  # noqa: F401  FORWARD
