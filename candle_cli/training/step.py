from candle_cli.training.trainer import Trainer as TrainingStep  # noqa: F401  FORWARD
