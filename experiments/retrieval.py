"""Table 5 of the paper: does finetuning on retrieved pairs beat finetuning on random ones?

CLIP is slow on a CPU, so the pool and the targets are evenly spaced parts of their splits.
Retrieval sees only the inputs, at native size.
"""

from collections import defaultdict
from functools import partial

import numpy as np
from runs import SEEDS, arguments, copy_files, last_weights, train_and_restore, trained, write_table

from candle_cli.data.dataset import find_data_set
from candle_cli.data.pairs import native_pairs
from candle_cli.imaging.files import list_images
from candle_cli.imaging.tensors import CPU
from candle_cli.retrieval.finetune import finetuning_recipe
from candle_cli.retrieval.options import SearchOptions
from candle_cli.retrieval.search import retrieve
from candle_cli.runtime.progress import SILENT
from candle_cli.storage.records import Provenance
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.training_data import RETRIEVED_FRACTION, TrainingData, pair_source

POOL_STRIDE, TARGET_STRIDE, STEPS = 6, 8, 100
SEARCHES = {
    "DINO": SearchOptions(top_k=2, clip="none"),
    "DINO and CLIP": SearchOptions(top_k=2),
}


def retrieved_pairs(given, pool, targets):
    native_pool, native_targets = native_pairs(pool), native_pairs(targets)
    images = list_images(copy_files((p.input for p in native_targets), given.runs / "queries"))
    dino, chosen = load_recipe(given.recipe).model.encoder, {}
    for title, options in SEARCHES.items():
        found = retrieve(images, native_pool, dino, options, CPU, SILENT).indices
        chosen[title] = [pool[index] for index in found]
        print(f"{title}: {len(found)} of {len(pool)} pairs, for {len(targets)} targets")
    return chosen


def mixture(recipe, chosen, pool):
    """As in `candle finetune`: mostly the chosen pairs, and otherwise the rest of the pool."""
    parts = [chosen, [pair for pair in pool if pair not in chosen]]
    sources = [pair_source(part, recipe) for part in parts]
    return TrainingData(sources, {}, (), Provenance(), (RETRIEVED_FRACTION, 1 - RETRIEVED_FRACTION))


def main(given):
    splits = find_data_set(given.data).splits
    pool, targets = splits["train"][::POOL_STRIDE], splits[given.split][::TARGET_STRIDE]
    copy_files((pair.input for pair in targets), given.runs / "targets/input")
    copy_files((pair.gt for pair in targets), given.runs / "targets/gt")
    retrieved, rows = retrieved_pairs(given, pool, targets), defaultdict(list)
    for seed in SEEDS:
        base = trained(given, "aligned", seed)
        before = (base / given.split / f"{pair.input.stem}.png" for pair in targets)
        rows["No finetuning"].append(copy_files(before, base / "targets"))

        weights = last_weights(base)
        settings = [f"seed={seed}", f"stages.0.steps={STEPS}", "data.crops_per_image=1"]
        recipe = finetuning_recipe(weights, settings)
        order = np.random.default_rng(seed).permutation(len(pool))
        drawn = [pool[index] for index in order[: len(retrieved["DINO and CLIP"])]]
        for title, chosen in ({"Random pairs": drawn} | retrieved).items():
            folder = given.runs / f"{title.lower().replace(' ', '-')}-{seed}"
            load_data = partial(mixture, recipe, chosen, pool)
            train_and_restore(folder, recipe, load_data, {"targets": targets}, weights)
            rows[title].append(folder / "targets")
    write_table(given.runs / "retrieval.md", rows, given.runs / "targets")


if __name__ == "__main__":
    main(arguments(__doc__))
