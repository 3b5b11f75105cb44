"""A Restormer block over a few rows at a time, for inference on a CPU.

Run whole, a block spends most of its time moving maps several times its input's size to and from
memory. A strip's intermediates stay in the cache. The result is the same.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.imaging.tiling import strips
from candle_cli.models.layers import as_rows
from candle_cli.models.restormer.layers import GDFN, MDTA, cosines

STRIP_VALUES = 400_000
"""Pixels × channels of a strip's input."""


def suits(features: Tensor) -> bool:
    return (
        features.is_cpu
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not torch.compiler.is_compiling()
        and features.shape[1] % 8 == 0
        and features[0].numel() > 2 * STRIP_VALUES
    )


def run_in_strips(
    features: Tensor,
    attention_norm: nn.LayerNorm,
    attention: MDTA,
    feed_forward_norm: nn.LayerNorm,
    feed_forward: GDFN,
) -> Tensor:
    pixels = features.permute(0, 2, 3, 1).contiguous()
    result = torch.empty_like(pixels)
    for image, out in zip(pixels, result, strict=True):
        spans = strips(len(image), max(4, STRIP_VALUES // image[0].numel()))
        attended = _attend(attention_norm, attention, image, spans)
        _feed_forward(feed_forward_norm, feed_forward, attended, spans, out)
    return result.permute(0, 3, 1, 2)


def _attend(norm: nn.LayerNorm, attention: MDTA, image: Tensor, spans: list[slice]) -> Tensor:
    """H×W×C plus its attention. The attention matrix is a sum over pixels, so strips add up."""
    channels = image.shape[-1]
    *projections, close = attention.weights(image.dtype)
    values = torch.empty_like(image)
    products, squares = image.new_zeros(channels, channels), image.new_zeros(2, channels)
    for span in spans:
        query, key, value = _project(norm, projections, image, span)
        products.addmm_(query.T, key)
        values[span].view_as(value).copy_(value)
        squares[0] += query.square_().sum(0)
        squares[1] += key.square_().sum(0)
    mixer = attention.mixer(cosines(products[None], *squares[:, None]), close)[0]
    for span in spans:
        rows = values[span].flatten(0, 1)
        torch.add(image[span].flatten(0, 1), rows @ mixer, out=rows)
    return values


def _feed_forward(
    norm: nn.LayerNorm, layer: GDFN, image: Tensor, spans: list[slice], out: Tensor
) -> None:
    *projections, close = layer.weights(image.dtype)
    for span in spans:
        gate, content = _project(norm, projections, image, span)
        hidden = F.gelu(gate).mul_(content)
        torch.addmm(image[span].flatten(0, 1), hidden, close.T, out=out[span].flatten(0, 1))


def _project(norm: nn.LayerNorm, weights: list[Tensor], image: Tensor, span: slice) -> list[Tensor]:
    """A norm, then several local projections of it, as pixels × channels matrices."""
    # One more row on each side, where there is one, for the 3×3.
    rows = image[max(span.start - 1, 0) : span.stop + 1]
    normed = F.layer_norm(rows, rows.shape[-1:], norm.weight, norm.bias, norm.eps)
    if any(lacking := (span.start == 0, span.stop >= len(image))):
        normed = F.pad(normed, (0, 0, 0, 0, *map(int, lacking)))  # No bias follows, so 0 stays 0.
    results = []
    for matrix, filters in zip(weights[::2], weights[1::2], strict=True):
        mixed = F.linear(normed, matrix)[None].permute(0, 3, 1, 2)
        results.append(as_rows(F.conv2d(mixed, filters, padding=(0, 1), groups=len(filters)))[0])
    return results
