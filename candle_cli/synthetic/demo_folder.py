from candle_cli.synthetic.folders import (
    PAIRS,  # noqa: F401  FORWARD
    demo_folder,  # noqa: F401  FORWARD
)
