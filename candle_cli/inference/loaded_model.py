from candle_cli.inference.pipeline import LoadedModel  # noqa: F401  FORWARD
