from candle_cli.data.guess.partners import pair_names  # noqa: F401  FORWARD
