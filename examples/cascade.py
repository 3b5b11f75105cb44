"""A network that runs two checkpoints, one after the other. Training changes both."""

from torch import nn

import candle_cli


class Cascade(nn.Module):
    def __init__(self, first="candle-small", second="candle-srd"):
        super().__init__()
        self.first, self.second = candle_cli.module(first), candle_cli.module(second)

    def forward(self, image):
        return self.second(self.first(image).clamp(0, 1))
