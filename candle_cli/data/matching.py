from candle_cli.data.results import (
    check_distinct,  # noqa: F401  FORWARD
    check_one_version,  # noqa: F401  FORWARD
    scenes_of,  # noqa: F401  FORWARD
)
from candle_cli.data.results import match_ground_truth as match_truths  # noqa: F401  FORWARD
from candle_cli.data.results import match_versions as match_alike  # noqa: F401  FORWARD
from candle_cli.data.results import select_role as choose  # noqa: F401  FORWARD
