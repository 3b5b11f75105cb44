"""Ranking 750 targets against 40,000 cached embeddings as wide as DINOv3-L's and CLIP's."""

import json
import os
from contextlib import closing
from pathlib import Path

import numpy as np
from harness import parser, report, run_python, scratch

from candle_cli.retrieval.embed import Embedder, EmbeddingCache, embed
from candle_cli.retrieval.search import nearest

TARGETS, POOL = 750, 40_000
# Neither the images nor the weights are real, so embedding anything would fail.
PATHS = [Path(f"{number}.png") for number in range(TARGETS + POOL)]
WIDTHS = {Embedder("dino", Path("dino")): 1024, Embedder("clip", Path("clip")): 512}


def fill_cache():
    rng = np.random.default_rng(0)
    for path in (*PATHS, *(embedder.file for embedder in WIDTHS)):
        path.write_text(path.name)
    with closing(EmbeddingCache()) as cache:
        for embedder, width in WIDTHS.items():
            prefix = embedder.cache_prefix(cache)
            keys = (prefix + cache.hash_of(path) for path in PATHS)
            cache.put({key: rng.standard_normal(width, np.float32) for key in keys})


def rank():
    with closing(EmbeddingCache()) as cache:
        vectors, embedded = embed(PATHS, list(WIDTHS), cache)
    targets, pool = zip(*(np.split(matrix, [TARGETS]) for matrix in vectors), strict=True)
    found = nearest(targets, pool, [1, 1], [str(n // 40) for n in range(POOL)], 10, 3)
    return {"embedded": embedded, "neighbours": sum(map(len, found))}


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--rank", action="store_true", help="rank in the current folder")
    chosen = arguments.parse_args()
    if chosen.rank:
        report(rank(), as_json=True)
    else:
        with scratch():
            os.environ["CANDLE_CACHE"] = "cache"
            fill_cache()
            cost = run_python(__file__, "--rank")
        report(json.loads(cost.out) | cost.document(), chosen.json)
