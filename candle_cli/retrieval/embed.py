"""One unit vector for each image: DINO's class token, or CLIP's embedding."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from candle_cli.encoders import pretrained
from candle_cli.encoders.layers import pooled
from candle_cli.encoders.locations import content_hash
from candle_cli.errors import CandleError
from candle_cli.imaging.images import Image, read_image, resize
from candle_cli.imaging.tensors import CPU, to_tensor
from candle_cli.imaging.tiling import strips
from candle_cli.retrieval.cache import EmbeddingCache, Vector
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress

SIDE = 224
_BATCH = 16


@dataclass(frozen=True)
class Embedder:
    name: str
    file: Path

    def cache_prefix(self, cache: EmbeddingCache) -> str:
        hashed = content_hash if self.file.is_dir() else cache.content_hash
        return f"{self.name}:{hashed(self.file)}:"

    @classmethod
    def find(cls, name: str, file: Path | None = None) -> "Embedder":
        return cls(name, pretrained.find_weights(name, file))

    @classmethod
    def clip(cls, choice: str) -> "Embedder":
        """`choice` is a timm name, or a file of weights for the default CLIP."""
        is_file = Path(choice).is_file() or choice.lower().endswith(
            (".safetensors", ".pth", ".pt", ".bin")
        )
        try:
            return cls.find(pretrained.CLIP, Path(choice)) if is_file else cls.find(choice)
        except CandleError as error:
            reason = str(error).splitlines()[0].rstrip(".")
            raise CandleError(
                f"CLIP cannot be loaded: {reason}.\n"
                "Name a local file with --clip FILE, or retrieve with DINO alone: --clip none"
            ) from error


def embed(
    paths: Sequence[Path],
    embedders: Sequence[Embedder],
    cache: EmbeddingCache,
    device: torch.device = CPU,
    progress: Progress = SILENT,
) -> tuple[list[Vector], int]:
    """A paths × width matrix for each embedder, and how many images were not in the cache."""
    hashes = [cache.content_hash(path) for path in progress.track("hashing", paths, len(paths))]
    prefixes = [embedder.cache_prefix(cache) for embedder in embedders]
    missing = [
        (digest, path)
        for digest, path in dict(zip(hashes, paths, strict=True)).items()
        if any(cache.get(prefix + digest) is None for prefix in prefixes)
    ]
    networks = [pretrained.load_pretrained(e.name, e.file).to(device) for e in embedders if missing]
    # Decoded once for all embedders: a 24 MP file costs more to read than to embed.
    images = map_ahead(lambda item: resize(read_image(item[1]), (SIDE, SIDE)), missing)
    for group in strips(len(missing), _BATCH):
        batch = [next(images) for _ in missing[group]]
        for prefix, network in zip(prefixes, networks, strict=True):
            vectors = _embed_batch(network, batch, device)
            cache.put(
                {
                    prefix + digest: row
                    for (digest, _), row in zip(missing[group], vectors, strict=True)
                }
            )
        progress.update("embedding", group.stop, len(missing))
    return [
        np.array([cache.get(prefix + digest) for digest in hashes]) for prefix in prefixes
    ], len(missing)


@torch.inference_mode()
def _embed_batch(network: Any, images: Sequence[Image], device: torch.device) -> Vector:
    batch = torch.cat([to_tensor(image, device) for image in images])
    return F.normalize(pooled(network, pretrained.normalise(batch, network))).cpu().numpy()
