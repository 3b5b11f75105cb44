"""The flags of `release`. This module does not import torch."""

from pathlib import Path

from candle_cli.runtime.settings import Settings, flag


class ReleaseOptions(Settings):
    inputs: Path | None = flag(None, "The results' inputs, if they have moved.", metavar="DIR")
    weights: tuple[Path, ...] = flag((), "Weights that have moved.", metavar="FILE")
    include: tuple[Path, ...] = flag((), "A file or folder that your code reads.", metavar="PATH")
    offline: bool = flag(False, "Also include the pretrained models that were downloaded.")
    overwrite: bool = flag(False, "Also replace an edited fact sheet, or other models.")
