from candle_cli.training.recipe_io import _STORED_SPELLINGS as SPELLINGS  # noqa: F401  FORWARD
from candle_cli.training.recipe_io import Document, with_references  # noqa: F401  FORWARD
from candle_cli.training.recipe_io import _parse_override as parse_override  # noqa: F401  FORWARD
