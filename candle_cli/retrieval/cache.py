from candle_cli.retrieval.embed import EmbeddingCache  # noqa: F401  FORWARD
