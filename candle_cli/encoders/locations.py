from candle_cli.checkpoints.local_files import recall_location as recall  # noqa: F401  FORWARD
from candle_cli.storage.hashing import content_hash  # noqa: F401  FORWARD
