"""With DINO alone, does a scene find itself under other lighting, first among 72 photos?

python experiments/self_retrieval.py PHOTOS REAL_PAIRS
"""

import sys
from contextlib import closing
from itertools import permutations
from pathlib import Path

import numpy as np

from candle_cli.data.dataset import find_data_set
from candle_cli.encoders.pretrained import DINOV2_SMALL
from candle_cli.imaging.io import find_images
from candle_cli.retrieval.embed import Embedder, EmbeddingCache, embed

STRANGERS = 72


def main(photos, real_pairs):
    pairs = find_data_set(real_pairs).splits["train"]
    strangers = np.random.default_rng(0).permutation(find_images(photos))[:STRANGERS]
    paths = [*strangers, *(pair.input for pair in pairs)]
    with closing(EmbeddingCache()) as cache:
        (vectors,), _ = embed(paths, [Embedder.find(DINOV2_SMALL)], cache)
    others, lit = np.split(vectors, [STRANGERS])
    wins = [
        lit[a] @ lit[b] > (others @ lit[a]).max()
        for a, b in permutations(range(len(pairs)), 2)
        if pairs[a].scene == pairs[b].scene
    ]
    print(f"First in {sum(wins)} of {len(wins)} trials")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
