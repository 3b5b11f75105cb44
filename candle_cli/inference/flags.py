from candle_cli.inference.settings import as_flags  # noqa: F401  FORWARD
