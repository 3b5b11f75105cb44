"""A faster form of the Restormer block for inference on a CPU, which works on a few rows at a time.

On a whole image, a block spends most of its time moving large feature maps to and from memory. The
feature maps of a strip stay in the CPU's cache. The result is the same.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.imaging.tiling import strips
from candle_cli.models.layers import as_rows
from candle_cli.models.restormer.block import TransformerBlock
from candle_cli.models.restormer.layers import GDFN, MDTA, cosines

STRIP_VALUES = 400_000
"""The size of a strip's input, in pixels × channels."""


def convert_to_strips(network: nn.Module) -> None:
    """Replace the transformer blocks of a network on the CPU with `StripBlock`s, in place.

    The strip form reads the layers' weights and never calls their `forward`. So a block is left as
    it is if it has hooks, or if someone has edited it and the two forms no longer agree.
    """
    for parent in list(network.modules()):
        for name, block in list(parent.named_children()):
            if type(block) is TransformerBlock and not _has_hooks(block) and _forms_agree(block):
                parent.add_module(name, StripBlock(block))


class StripBlock(TransformerBlock):
    """Shares the layers of a `TransformerBlock`, and runs them in strips where that is faster."""

    def __init__(self, block: TransformerBlock) -> None:
        nn.Module.__init__(self)
        self.training = block.training
        for name, layer in block.named_children():
            self.add_module(name, layer)
        self._converted_layers = list(self.modules())[1:]

    def compute(self, features: Tensor, guide: Tensor | None = None) -> Tensor:
        if guide is None and _suits_strips(features) and self._is_unchanged():
            return _run_in_strips(self, features)
        return super().compute(features, guide)

    def _is_unchanged(self) -> bool:
        """False once a hook has been added, or a layer replaced, after the conversion."""
        return list(self.modules())[1:] == self._converted_layers and not _has_hooks(self)


def _has_hooks(block: nn.Module) -> bool:
    shared = torch.nn.modules.module  # It holds the hooks that apply to every module.
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        return True
    return any(layer._forward_hooks or layer._forward_pre_hooks for layer in block.modules())


@torch.no_grad()
def _forms_agree(block: TransformerBlock) -> bool:
    """Compare the strip form with the block's own `forward`, on a few random pixels."""
    try:
        weight = block.attention_norm.weight
        generator = torch.Generator().manual_seed(0)
        sample = torch.randn(1, len(weight), 4, 4, generator=generator, dtype=weight.dtype)
        return torch.allclose(_run_in_strips(block, sample), block(sample), 1e-4, 1e-4)
    except (AttributeError, RuntimeError, TypeError):  # A layer has been replaced by another kind.
        return False


def _suits_strips(features: Tensor) -> bool:
    return (
        features.is_cpu
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
        and not torch.compiler.is_compiling()
        and features.shape[1] % 8 == 0
        and features[0].numel() > 2 * STRIP_VALUES
    )


def _run_in_strips(block: TransformerBlock, features: Tensor) -> Tensor:
    pixels = features.permute(0, 2, 3, 1).contiguous()
    result = torch.empty_like(pixels)
    for image, out in zip(pixels, result, strict=True):
        spans = strips(len(image), max(4, STRIP_VALUES // image[0].numel()))
        attended = _attend(block.attention_norm, block.attention, image, spans)
        _feed_forward(block.feed_forward_norm, block.feed_forward, attended, spans, out)
    return result.permute(0, 3, 1, 2)


def _attend(norm: nn.LayerNorm, attention: MDTA, image: Tensor, spans: list[slice]) -> Tensor:
    """Add attention to an H×W×C image. The attention matrix is summed strip by strip."""
    channels = image.shape[-1]
    *projections, out_proj = attention.weights(image.dtype)
    values = torch.empty_like(image)
    products, squares = image.new_zeros(channels, channels), image.new_zeros(2, channels)
    for span in spans:
        query, key, value = _project_strip(norm, projections, image, span)
        products.addmm_(query.T, key)
        values[span].view_as(value).copy_(value)
        squares[0] += query.square_().sum(0)
        squares[1] += key.square_().sum(0)
    mixer = attention.mixer(cosines(products[None], *squares[:, None]), out_proj)[0]
    for span in spans:
        rows = values[span].flatten(0, 1)
        torch.add(image[span].flatten(0, 1), rows @ mixer, out=rows)
    return values


def _feed_forward(
    norm: nn.LayerNorm, layer: GDFN, image: Tensor, spans: list[slice], out: Tensor
) -> None:
    *projections, out_proj = layer.weights(image.dtype)
    for span in spans:
        gate, content = _project_strip(norm, projections, image, span)
        hidden = F.gelu(gate).mul_(content)
        torch.addmm(image[span].flatten(0, 1), hidden, out_proj.T, out=out[span].flatten(0, 1))


def _project_strip(
    norm: nn.LayerNorm, weights: list[Tensor], image: Tensor, span: slice
) -> list[Tensor]:
    """Normalise a strip and apply each 1×1 and 3×3 pair. The results are pixels × channels."""
    # The 3×3 convolution needs one more row on each side, except at the edge of the image.
    rows = image[max(span.start - 1, 0) : span.stop + 1]
    normed = F.layer_norm(rows, rows.shape[-1:], norm.weight, norm.bias, norm.eps)
    if any(at_edge := (span.start == 0, span.stop >= len(image))):
        normed = F.pad(normed, (0, 0, 0, 0, *map(int, at_edge)))  # No bias follows, so 0 stays 0.
    results = []
    for matrix, filters in zip(weights[::2], weights[1::2], strict=True):
        mixed = F.linear(normed, matrix)[None].permute(0, 3, 1, 2)
        results.append(as_rows(F.conv2d(mixed, filters, padding=(0, 1), groups=len(filters)))[0])
    return results
