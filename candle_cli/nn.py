"""CANDLE's blocks and networks, under the paper's names. docs/blocks.md describes them."""

from candle_cli.models.candle.colour_frequency import BFACG, SFFB
from candle_cli.models.candle.dog import DOG, DRFB, PSF
from candle_cli.models.candle.guidance import Guidance, TokenProjection
from candle_cli.models.candle.network import CANDLE
from candle_cli.models.densesr import DenseSR
from candle_cli.models.nafnet import NAFNet
from candle_cli.models.priors import Priors
from candle_cli.models.restormer.block import TransformerBlock

__all__ = [
    "BFACG",
    "CANDLE",
    "DOG",
    "DRFB",
    "PSF",
    "SFFB",
    "DenseSR",
    "Guidance",
    "NAFNet",
    "Priors",
    "TokenProjection",
    "TransformerBlock",
]
