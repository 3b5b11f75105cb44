from candle_cli.storage.hashing import content_hash  # noqa: F401  FORWARD
