"""The tokens of a training batch: running the frozen encoder, caching and mixing its output."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from candle_cli.models.priors import Priors
from candle_cli.training.batches import Batch, ImageKey
from candle_cli.training.samples import POOL

Encode = Callable[[Tensor, int | None], list[Tensor]]
"""From images and a token grid to one map of tokens for each layer. An `Encoder` is one."""


class TokenCache:
    """The tokens of whole images, in fp16, in the CPU's memory.

    It holds those of the images that are being cropped now. It also keeps those of image files for
    later epochs, until `budget` bytes are used. It evicts none of these, because each comes again
    only after all the others have.

    A hit and a miss give the same numbers, since each image is encoded by itself and then rounded.
    So the cache needs no saving for a run to resume exactly.
    """

    def __init__(self, budget: float) -> None:
        self._free = budget
        self._kept: dict[ImageKey, list[Tensor]] = {}
        self._recent: dict[ImageKey, list[Tensor]] = {}

    def tokens(
        self, key: ImageKey, image: Tensor, encode: Encode, grid: int | None
    ) -> list[Tensor]:
        if found := self._kept.get(key) or self._recent.get(key):
            return found
        tokens = [layer.half().cpu() for layer in encode(image[None], grid)]
        size = sum(layer.nbytes for layer in tokens)
        if isinstance(key.origin, Path) and size <= self._free:
            self._kept[key] = tokens
            self._free -= size
        else:
            self._recent[key] = tokens
            if len(self._recent) > 2 * POOL:
                del self._recent[next(iter(self._recent))]
        return tokens


def priors_of(
    batch: Batch, encode: Encode | None, grid: int | None = None, cache: TokenCache | None = None
) -> Priors:
    """What the network is given besides the input. One cache serves one `grid`."""
    images = batch.input if batch.overview is None else batch.overview
    if encode is None:
        semantic = []
    elif cache and batch.image_keys:
        by_image = [
            [layer.to(images.device).float() for layer in cache.tokens(key, image, encode, grid)]
            for key, image in zip(batch.image_keys, images, strict=True)
        ]
        semantic = [torch.cat(layer) for layer in zip(*by_image, strict=True)]
    else:
        semantic = encode(images, grid)
    return Priors(semantic, batch.geometry, batch.overview, batch.windows)


def mix_mean_tokens(priors: Priors, max_fraction: float) -> Priors:
    """Move each image's mean token towards another image's, by a random fraction of the distance.

    The mean token shows which data set an image is from. A network that reads it learns a separate
    behaviour for each data set, and then does not treat real photos as it treats renders.
    This follows MixStyle (Zhou et al., ICLR 2021), but mixes only the means. Tokens keep their
    lengths.
    """
    if not priors.semantic:
        return priors
    count, device = len(priors.semantic[0]), priors.semantic[0].device
    fractions = max_fraction * torch.rand(count, 1, 1, 1, device=device)
    others = torch.randperm(count, device=device)
    mixed = []
    for tokens in priors.semantic:
        means = tokens.mean((2, 3), keepdim=True)
        moved = tokens + fractions * (means[others] - means)
        mixed.append(F.normalize(moved) * tokens.norm(dim=1, keepdim=True))
    return replace(priors, semantic=mixed)
