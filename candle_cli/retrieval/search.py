"""Finding the training pairs nearest to each target image, and writing them to files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from candle_cli.data.pairs import Pair
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import EncoderConfig
from candle_cli.imaging.arrays import shrink
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.imaging.tiling import strips
from candle_cli.imaging.writing import write_image
from candle_cli.retrieval.embed import Embedder, EmbeddingCache, Vector, embed
from candle_cli.retrieval.options import SearchOptions
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import write_csv
from candle_cli.storage.output_folder import OutputFolder

_SHEET_TARGETS = 50
_SHEET_NEIGHBOURS = 8
_THUMBNAIL = 176


class Neighbour(NamedTuple):
    pair: int
    """An index into the pool."""
    similarity: float


@dataclass(frozen=True)
class Retrieval:
    """The neighbours of each target, in a pool of training pairs."""

    targets: Sequence[ImageFile]
    pool: Sequence[Pair]
    neighbours: list[list[Neighbour]]
    embedded: int
    """How many images were not in the cache."""

    @property
    def indices(self) -> list[int]:
        """The places in the pool of all the retrieved pairs."""
        return sorted({near.pair for row in self.neighbours for near in row})

    def rows(self) -> list[dict[str, Any]]:
        """The rows of neighbours.csv."""
        return [
            {
                "target": target.name.as_posix(),
                "rank": rank,
                "pair": self.pool[near.pair].name,
                "similarity": round(near.similarity, 6),
            }
            for target, row in zip(self.targets, self.neighbours, strict=True)
            for rank, near in enumerate(row, 1)
        ]

    def write(self, folder: OutputFolder) -> None:
        """Write neighbours.csv and the contact sheets."""
        table, *sheets = neighbour_files(len(self.targets))
        rows = self.rows()
        with folder.writing(table) as path:
            write_csv(path, list(rows[0]), (list(row.values()) for row in rows))
        thumbnail = lru_cache(1000)(lambda path: shrink(read_image(path), _THUMBNAIL))
        for name, span in zip(sheets, strips(len(self.targets), _SHEET_TARGETS), strict=True):
            images, captions = [], []
            for target, row in zip(self.targets[span], self.neighbours[span], strict=True):
                shown = [(self.pool[pair], value) for pair, value in row[:_SHEET_NEIGHBOURS]]
                first = thumbnail(target.path)
                images.append([first, *(thumbnail(pair.input) for pair, _ in shown)])
                captions.append(
                    [target.name.name, *(f"{value:.2f} {pair.input.name}" for pair, value in shown)]
                )
                # A dark input shows little, so its ground truth goes beneath it.
                blank = np.ones(first.shape, np.float32)
                images.append([blank, *(thumbnail(pair.gt) for pair, _ in shown)])
                captions.append(["", *["ground truth"] * len(shown)])
            sheet = contact_sheet(images, ("target", "neighbours"), captions, _THUMBNAIL)
            with folder.writing(name) as path:
                write_image(path, sheet)


def neighbour_files(target_count: int) -> list[str]:
    pages = range(2, len(strips(target_count, _SHEET_TARGETS)) + 1)
    return ["neighbours.csv", "neighbours.png", *(f"neighbours-{page}.png" for page in pages)]


def retrieve(
    targets: Sequence[ImageFile],
    pool: Sequence[Pair],
    dino: EncoderConfig,
    options: SearchOptions,
    device: torch.device,
    progress: Progress,
) -> Retrieval:
    embedders, weights = [Embedder.find(dino.name, dino.file)], [1.0]
    if options.uses_clip:
        embedders.append(Embedder.clip(options.clip or pretrained.CLIP))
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
    return Retrieval(targets, pool, neighbours, embedded)


def nearest(
    targets: Sequence[Vector],
    pool: Sequence[Vector],
    weights: Sequence[float],
    scenes: Sequence[str],
    top_k: int,
    per_scene: int,
) -> list[list[Neighbour]]:
    """Each target's best `top_k`, by the weighted mean of the embedders' cosine similarities.

    A scene has dozens of lightings, so `per_scene` keeps one scene from filling the whole list.
    """

    def best_first(similarities: Vector) -> Iterator[Neighbour]:
        taken: Counter[str] = Counter()
        for index in map(int, np.argsort(-similarities, kind="stable")):
            taken[scenes[index]] += 1
            if taken[scenes[index]] <= per_scene:
                yield Neighbour(index, float(similarities[index]))

    found = []
    for rows in strips(len(targets[0]), 256):
        parts = zip(weights, targets, pool, strict=True)
        mean = np.sum(
            [weight / sum(weights) * (ours[rows] @ theirs.T) for weight, ours, theirs in parts], 0
        )
        found += [list(islice(best_first(row), top_k)) for row in mean]
    return found
