from candle_cli.metrics.perceptual import find_metric_weights as find_weights  # noqa: F401  FORWARD
from candle_cli.metrics.perceptual import load_lpips  # noqa: F401  FORWARD
