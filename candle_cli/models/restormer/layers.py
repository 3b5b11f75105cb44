"""MDTA and GDFN, arranged for channels-last tensors. `reference.py` has their published form.

Training keeps the results of the 1×1 convolutions, and checkpoints the cheap steps after them. Each
layer's output projection is the attribute `close`, because stored state dicts have that key.
"""

from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.layers import (
    Pointwise,
    Result,
    as_map,
    as_rows,
    autocast_dtype,
    cast_together,
    checkpointed,
    depthwise,
    depthwise3x3,
    pointwise,
)

Steered = Literal["query", "value"]
"""The part of the attention that a guidance map enters."""
_MIN_RECOMPUTED_VALUES = 2**18


class LocalProjection(nn.Module):
    """The weights of a 1×1 convolution, and of the depthwise 3×3 that follows it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.pointwise = Pointwise(inputs, outputs)
        self.depthwise = depthwise3x3(outputs)

    def weights(self, extra_outputs: int = 0) -> list[Tensor]:
        return [
            _padded(layer.weight, 0, extra_outputs) for layer in (self.pointwise, self.depthwise)
        ]


def _recomputed(function: Callable[..., Result], features: Tensor, *more: Tensor) -> Result:
    """Checkpoint the function, unless its maps are so small that they are not worth the time."""
    is_small = features.shape[1:].numel() < _MIN_RECOMPUTED_VALUES
    return function(features, *more) if is_small else checkpointed(function, features, *more)


def _padded(weight: Tensor, axis: int, zeros: int) -> Tensor:
    return F.pad(weight, (0, 0) * (weight.ndim - 1 - axis) + (0, zeros)) if zeros else weight


class MDTA(nn.Module):
    """Multi-Dconv head transposed attention, which attends across channels and not pixels.

    A guidance map may supply its queries, or be added to its values.
    """

    def __init__(self, channels: int, heads: int, steered: Steered | None) -> None:
        super().__init__()
        self.heads = heads
        self.steered = steered
        self.query = LocalProjection(channels, channels)
        self.key = LocalProjection(channels, channels)
        self.value = LocalProjection(channels, channels)
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))
        self.close = Pointwise(channels, channels)

    def weights(self, dtype: torch.dtype) -> list[Tensor]:
        """The 1×1 and 3×3 weights of the query, key and value, then the output projection."""
        local = (*self.query.weights(), *self.key.weights(), *self.value.weights())
        return cast_together(dtype, *local, self.close.weight)

    def sources(self, features: Tensor, guide: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs of the query, key and value projections."""
        if guide is None:
            return features, features, features
        if self.steered == "query":
            return guide.expand_as(features), features, features
        return features, features, features + guide

    def mixer(self, similarity: Tensor, out_proj: Tensor) -> Tensor:
        """The attention matrix times the output projection, from B×C×C query-key cosines."""
        by_head = similarity.unflatten(2, (self.heads, -1)).unflatten(1, (self.heads, -1))
        within_heads = by_head.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
        attention = (within_heads * self.temperature).softmax(-1)
        return (attention.mT @ out_proj.T.unflatten(0, (self.heads, -1))).flatten(1, 2)

    def forward(self, features: Tensor, guide: Tensor | None) -> Tensor:
        features = features.to(autocast_dtype(features))
        *local, out_proj = self.weights(features.dtype)
        query, key, value = map(pointwise, self.sources(features, guide), local[::2])
        query_filters, key_filters, value_filters = local[1::2]
        sums = _recomputed(_filter_and_sum, query, query_filters, key, key_filters)
        return _recomputed(
            _filter_and_mix, value, value_filters, self.mixer(cosines(*sums), out_proj)
        )


def cosines(products: Tensor, query_squares: Tensor, key_squares: Tensor) -> Tensor:
    """The cosine similarity of each query channel with each key channel, from sums over pixels."""
    query_scale, key_scale = ((sums + 1e-24).rsqrt() for sums in (query_squares, key_squares))
    return products * query_scale[:, :, None] * key_scale[:, None]


def _filter_and_sum(
    query: Tensor, query_filters: Tensor, key: Tensor, key_filters: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Apply the depthwise filters, and return the sums over pixels that `cosines` takes."""
    query, key = as_rows(depthwise(query, query_filters)), as_rows(depthwise(key, key_filters))
    if query.dtype == torch.float16:
        query, key = _unit_columns(query), _unit_columns(key)
        ones = torch.ones_like(query[:, 0], dtype=torch.float32)
        return query.mT @ key, ones, ones
    wide = torch.promote_types(query.dtype, torch.float32)
    query_squares, key_squares = ((rows * rows).sum(1, dtype=wide) for rows in (query, key))
    return query.mT @ key, query_squares, key_squares


def _unit_columns(rows: Tensor) -> Tensor:
    """Scale each column to unit length. Without this, a sum over pixels overflows in fp16."""
    wide = rows.float()
    return (wide * (wide.square().sum(1, keepdim=True) + 1e-24).rsqrt()).to(rows.dtype)


def _filter_and_mix(value: Tensor, filters: Tensor, mixer: Tensor) -> Tensor:
    return as_map(as_rows(depthwise(value, filters)) @ mixer, value.shape[2])


class GDFN(nn.Module):
    """Gated-Dconv feed-forward network."""

    def __init__(self, channels: int, expansion: float) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.gate = LocalProjection(channels, hidden)
        self.content = LocalProjection(channels, hidden)
        self.close = Pointwise(hidden, channels)

    def weights(self, dtype: torch.dtype) -> list[Tensor]:
        """The 1×1 and 3×3 weights of the gate and the content, then the output projection.

        The hidden width is padded with zeros to a multiple of 8 (85 becomes 88), which is faster.
        """
        extra = -self.close.in_features % 8
        local = (*self.gate.weights(extra), *self.content.weights(extra))
        return cast_together(dtype, *local, _padded(self.close.weight, 1, extra))

    def forward(self, features: Tensor) -> Tensor:
        features = features.to(autocast_dtype(features))
        to_gate, gate_filters, to_content, content_filters, out_proj = self.weights(features.dtype)
        gate, content = pointwise(features, to_gate), pointwise(features, to_content)
        return _recomputed(_filter_and_gate, gate, gate_filters, content, content_filters, out_proj)


def _filter_and_gate(
    gate: Tensor, gate_filters: Tensor, content: Tensor, content_filters: Tensor, out_proj: Tensor
) -> Tensor:
    hidden = F.gelu(depthwise(gate, gate_filters)) * depthwise(content, content_filters)
    return pointwise(hidden, out_proj)
