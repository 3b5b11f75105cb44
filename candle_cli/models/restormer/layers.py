"""MDTA and GDFN, arranged for channels-last tensors. `reference.py` has their published form.

Checkpoints store each one's output projection under the name `close`.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.layers import Pointwise, as_map, as_rows, depthwise3x3

Steered = Literal["query", "value"]


class LocalProjection(nn.Module):
    """A 1×1 convolution, then a depthwise 3×3."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.pointwise = Pointwise(inputs, outputs)
        self.depthwise = depthwise3x3(outputs)

    def forward(self, features: Tensor) -> Tensor:
        return self.depthwise(self.pointwise(features))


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

    def sources(self, features: Tensor, guide: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """What the queries, the keys and the values are made from."""
        if guide is None:
            return features, features, features
        if self.steered == "query":
            return guide.expand_as(features), features, features
        return features, features, features + guide

    def mixer(self, cosines: Tensor) -> Tensor:
        """The attention matrix times the output projection, from B×C×C query-key cosines."""
        by_head = cosines.unflatten(2, (self.heads, -1)).unflatten(1, (self.heads, -1))
        within_heads = by_head.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
        attention = (within_heads * self.temperature).softmax(-1)
        projection = self.close.weight.T.unflatten(0, (self.heads, -1))
        return (attention.mT @ projection).flatten(1, 2)

    def forward(self, features: Tensor, guide: Tensor | None) -> Tensor:
        query, key, value = (
            as_rows(project(source))
            for project, source in zip(
                (self.query, self.key, self.value), self.sources(features, guide), strict=True
            )
        )
        cosines = _unit_columns(query).mT @ _unit_columns(key)
        return as_map(value @ self.mixer(cosines), features.shape[2])


def _unit_columns(rows: Tensor) -> Tensor:
    squares = rows.float().square().sum(1, keepdim=True)  # Half precision would overflow.
    return rows * (squares + 1e-24).rsqrt().clamp(max=torch.finfo(rows.dtype).max).to(rows.dtype)


class GDFN(nn.Module):
    """Gated-Dconv feed-forward network."""

    def __init__(self, channels: int, expansion: float) -> None:
        super().__init__()
        hidden = int(channels * expansion)
        self.gate = LocalProjection(channels, hidden)
        self.content = LocalProjection(channels, hidden)
        self.close = Pointwise(hidden, channels)

    def forward(self, features: Tensor) -> Tensor:
        return self.close(F.gelu(self.gate(features)) * self.content(features))
