"""MDTA and GDFN, arranged for channels-last tensors. `reference.py` has their published form.

The backward pass keeps the results of the 1×1 convolutions, and recomputes the cheap steps after
them. Checkpoints store each layer's output projection under the name `close`.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.layers import (
    Pointwise,
    as_map,
    as_rows,
    cast_together,
    depthwise,
    depthwise3x3,
    pointwise,
    product_type,
    recomputed,
)

Steered = Literal["query", "value"]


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


def _padded(weight: Tensor, axis: int, zeros: int) -> Tensor:
    return F.pad(weight, (0, 0) * (weight.ndim - 1 - axis) + (0, zeros)) if zeros else weight


class MDTA(nn.Module):
    """Multi-Dconv head transposed attention: across channels, not pixels.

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
        """The matrix and the filters of the query, key and value; then the output projection."""
        local = (*self.query.weights(), *self.key.weights(), *self.value.weights())
        return cast_together(dtype, *local, self.close.weight)

    def sources(self, features: Tensor, guide: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """What the queries, the keys and the values are made from."""
        if guide is None:
            return features, features, features
        if self.steered == "query":
            return guide.expand_as(features), features, features
        return features, features, features + guide

    def mixer(self, similarity: Tensor, close: Tensor) -> Tensor:
        """The attention matrix times the output projection, from B×C×C query-key cosines."""
        by_head = similarity.unflatten(2, (self.heads, -1)).unflatten(1, (self.heads, -1))
        within_heads = by_head.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
        attention = (within_heads * self.temperature).softmax(-1)
        return (attention.mT @ close.T.unflatten(0, (self.heads, -1))).flatten(1, 2)

    def forward(self, features: Tensor, guide: Tensor | None) -> Tensor:
        features = features.to(product_type(features))
        *local, close = self.weights(features.dtype)
        query, key, value = map(pointwise, self.sources(features, guide), local[::2])
        query_filters, key_filters, value_filters = local[1::2]
        sums = recomputed(_filter_and_sum, query, query_filters, key, key_filters)
        return recomputed(_filter_and_mix, value, value_filters, self.mixer(cosines(*sums), close))


def cosines(products: Tensor, query_squares: Tensor, key_squares: Tensor) -> Tensor:
    """Between each query channel and each key channel, from their sums over pixels."""
    query_scale, key_scale = ((sums + 1e-24).rsqrt() for sums in (query_squares, key_squares))
    return products * query_scale[:, :, None] * key_scale[:, None]


def _filter_and_sum(
    query: Tensor, query_filters: Tensor, key: Tensor, key_filters: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The arguments of `cosines`."""
    query, key = as_rows(depthwise(query, query_filters)), as_rows(depthwise(key, key_filters))
    if query.dtype == torch.float16:
        query, key = _unit_columns(query), _unit_columns(key)
        ones = torch.ones_like(query[:, 0], dtype=torch.float32)
        return query.mT @ key, ones, ones
    wide = torch.promote_types(query.dtype, torch.float32)
    query_squares, key_squares = ((rows * rows).sum(1, dtype=wide) for rows in (query, key))
    return query.mT @ key, query_squares, key_squares


def _unit_columns(rows: Tensor) -> Tensor:
    """In fp16, a sum over pixels would overflow unless its terms are scaled first."""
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
        """The matrix and the filters of the gate and the content; then the output projection.

        Tensor cores and vector registers want multiples of 8, so zeros fill a width such as 85.
        """
        extra = -self.close.in_features % 8
        local = (*self.gate.weights(extra), *self.content.weights(extra))
        return cast_together(dtype, *local, _padded(self.close.weight, 1, extra))

    def forward(self, features: Tensor) -> Tensor:
        features = features.to(product_type(features))
        to_gate, gate_filters, to_content, content_filters, close = self.weights(features.dtype)
        gate, content = pointwise(features, to_gate), pointwise(features, to_content)
        return recomputed(_filter_and_gate, gate, gate_filters, content, content_filters, close)


def _filter_and_gate(
    gate: Tensor, gate_filters: Tensor, content: Tensor, content_filters: Tensor, close: Tensor
) -> Tensor:
    hidden = F.gelu(depthwise(gate, gate_filters)) * depthwise(content, content_filters)
    return pointwise(hidden, close)
