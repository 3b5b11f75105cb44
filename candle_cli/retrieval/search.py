"""Finding the targets' neighbours, and showing what was found."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache

import torch

from candle_cli.data.pairs import Pair
from candle_cli.data.pictures import Picture
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.imaging.images import read_image, shrink, write_image
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.imaging.tiling import strips
from candle_cli.retrieval.cache import EmbeddingCache
from candle_cli.retrieval.embed import Embedder, embed
from candle_cli.retrieval.neighbours import Neighbour, nearest
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import write_csv
from candle_cli.storage.output_folder import OutputFolder

_SHEET_TARGETS = 50
_SHEET_NEIGHBOURS = 8
_THUMBNAIL = 176


@dataclass(frozen=True)
class SearchOptions:
    top_k: int = 10
    per_scene: int = 3
    clip: str = pretrained.CLIP
    """A timm name, a file, or `none`."""
    clip_weight: float = 0.5


@dataclass(frozen=True)
class Found:
    targets: Sequence[Picture]
    pool: Sequence[Pair]
    neighbours: list[list[Neighbour]]
    embedded: int
    """How many images were not in the cache."""

    @property
    def retrieved(self) -> list[Pair]:
        return [
            self.pool[index]
            for index in sorted({near.pair for row in self.neighbours for near in row})
        ]

    @property
    def file_names(self) -> list[str]:
        pages = range(2, len(strips(len(self.targets), _SHEET_TARGETS)) + 1)
        return ["neighbours.csv", "neighbours.png", *(f"neighbours-{page}.png" for page in pages)]

    def write(self, folder: OutputFolder) -> None:
        table, *sheets = self.file_names
        rows = (
            (target.name.as_posix(), rank, self.pool[near.pair].name, round(near.similarity, 6))
            for target, row in zip(self.targets, self.neighbours, strict=True)
            for rank, near in enumerate(row, 1)
        )
        with folder.writing(table) as path:
            write_csv(path, ("target", "rank", "pair", "similarity"), rows)
        thumbnail = lru_cache(1000)(lambda path: shrink(read_image(path), _THUMBNAIL))
        for name, span in zip(sheets, strips(len(self.targets), _SHEET_TARGETS), strict=True):
            pictures, captions = [], []
            for target, row in zip(self.targets[span], self.neighbours[span], strict=True):
                shown = [
                    (self.pool[near.pair].input, near.similarity)
                    for near in row[:_SHEET_NEIGHBOURS]
                ]
                pictures.append([thumbnail(target.path), *(thumbnail(path) for path, _ in shown)])
                captions.append(
                    [target.name.name, *(f"{value:.2f} {path.name}" for path, value in shown)]
                )
            sheet = contact_sheet(pictures, ("target", "neighbours"), captions, _THUMBNAIL)
            with folder.writing(name) as path:
                write_image(path, sheet)


def search(
    targets: Sequence[Picture],
    pool: Sequence[Pair],
    dino: EncoderConfig,
    options: SearchOptions,
    device: torch.device,
    progress: Progress,
) -> Found:
    embedders, weights = [Embedder.find(dino.name, dino.file)], [1.0]
    if options.clip.lower() != "none":
        embedders.append(Embedder.clip(options.clip))
        weights = [1 - options.clip_weight, options.clip_weight]
    paths = [*(target.path for target in targets), *(pair.input for pair in pool)]
    with closing(EmbeddingCache()) as cache:
        vectors, embedded = embed(paths, embedders, cache, device, progress)
    neighbours = nearest(
        [matrix[: len(targets)] for matrix in vectors],
        [matrix[len(targets) :] for matrix in vectors],
        weights,
        [pair.scene for pair in pool],
        options.top_k,
        options.per_scene,
    )
    return Found(targets, pool, neighbours, embedded)
