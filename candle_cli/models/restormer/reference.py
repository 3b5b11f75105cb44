"""The Restormer block exactly as it is published. It is slow, and easy to check.

Tests compare the fast forms with it, and `candle info` counts multiply-adds on it.
"""

import copy
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.layers import ChannelNorm
from candle_cli.models.restormer.block import TransformerBlock
from candle_cli.models.restormer.layers import LocalProjection

Network = TypeVar("Network", bound=nn.Module)


def _norm(layer: ChannelNorm, x: Tensor) -> Tensor:
    centred = x - x.mean(1, keepdim=True)
    scaled = centred / (x.var(1, keepdim=True, correction=0) + layer.eps).sqrt()
    return scaled * layer.weight[:, None, None] + layer.bias[:, None, None]


def _pointwise(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.conv2d(x, layer.weight[..., None, None].clone(memory_format=torch.contiguous_format))


def _project(layer: LocalProjection, x: Tensor) -> Tensor:
    return layer.depthwise(_pointwise(layer.pointwise, x))


def reference_block(block: TransformerBlock, x: Tensor, guide: Tensor | None = None) -> Tensor:
    x = x.contiguous()
    attention, feed_forward = block.attention, block.feed_forward
    inputs = attention.sources(_norm(block.attention_norm, x), guide)
    q, k, v = (
        _project(layer, source).flatten(2).unflatten(1, (attention.heads, -1))
        for layer, source in zip(
            (attention.query, attention.key, attention.value), inputs, strict=True
        )
    )
    similarity = F.normalize(q, dim=-1) @ F.normalize(k, dim=-1).mT
    weights = (similarity * attention.temperature).softmax(-1)
    x = x + _pointwise(attention.close, (weights @ v).reshape(x.shape))

    normed = _norm(block.feed_forward_norm, x)
    gated = F.gelu(_project(feed_forward.gate, normed)) * _project(feed_forward.content, normed)
    return x + _pointwise(feed_forward.close, gated)


class ReferenceBlock(TransformerBlock):
    """Shares the layers of a block, and runs them in the published form and memory layout."""

    def __init__(self, block: TransformerBlock) -> None:
        nn.Module.__init__(self)
        for name, layer in block.named_children():
            self.add_module(name, layer)
        for weight in self.parameters():
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)

    def compute(self, features: Tensor, guide: Tensor | None = None) -> Tensor:
        return reference_block(self, features, guide)


def in_reference_form(network: Network) -> Network:
    """A copy of the network, with a `ReferenceBlock` for each transformer block."""
    copied = copy.deepcopy(network)
    for parent in list(copied.modules()):
        for name, child in list(parent.named_children()):
            if type(child) is TransformerBlock:
                parent.add_module(name, ReferenceBlock(child))
    return copied
