"""The flags of `analyze`. This module does not import torch."""

from candle_cli.runtime.settings import Settings, flag


class AnalyzeOptions(Settings):
    encoder: tuple[str, ...] = flag(
        (),
        "A name or a folder. By default: DINOv3, DINOv2, CLIP and ResNet-50.",
        metavar="NAME[=FILE]",
    )
    size: int = flag(448, "Resize images to N×N for the encoders.", ge=64, le=2048)
    max_pairs: int = flag(100, "Use at most N pairs, evenly spaced.", ge=1)
    overwrite: bool = flag(False, "Replace files that candle did not write.")
