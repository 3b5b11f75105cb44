from candle_cli.data.manifest import Marker as Mark  # noqa: F401  FORWARD
