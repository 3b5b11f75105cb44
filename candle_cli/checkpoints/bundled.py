from candle_cli.checkpoints.assets import DEFAULT_MODEL, FOLDER, bundled_models  # noqa: F401  FORWARD
from candle_cli.checkpoints.assets import find_checkpoint as find_weights  # noqa: F401  FORWARD
