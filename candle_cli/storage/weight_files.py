from candle_cli.storage.torch_files import is_safetensors  # noqa: F401  FORWARD
from candle_cli.storage.torch_files import read_weights  # noqa: F401  FORWARD
from candle_cli.storage.torch_files import load_strictly  # noqa: F401  FORWARD
