from candle_cli.runtime.user_code import CodeFiles  # noqa: F401  FORWARD
