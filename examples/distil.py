"""Distillation: a loss that draws the result towards that of a teacher."""

import torch
from torch import nn

import candle_cli


class Teacher(nn.Module):
    def __init__(self, weights="candle-small"):
        super().__init__()
        self.teacher = candle_cli.module(weights)

    def forward(self, restored, gt, image):
        with torch.no_grad():
            taught = self.teacher(image).clamp(0, 1)
        return (restored - taught).abs().mean()
