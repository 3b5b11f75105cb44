"""Does retrieval help? And Table 5's stack, with the ablation's network.

    python experiments/finetuning.py MINIATURE PHOTOS RUNS DOMAIN...

The network has seen the miniature's table-tops alone. The pool holds those, and relit photos from
every folder of PHOTOS. The targets are other photos, of the folders named DOMAIN alone.
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from ablation import SHIPPED, row_folder, run_row
from candle_cli.training.launch import RunOptions, opening_run
from scoring import print_table, spread
from training_runs import RECIPE, SEEDS

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.data.dataset import find_data_set
from candle_cli.imaging.arrays import resize
from candle_cli.imaging.files import list_images
from candle_cli.imaging.io import find_images, read_image, write_image
from candle_cli.imaging.tensors import CPU
from candle_cli.retrieval.finetune import RETRIEVED_SHARE, finetuning_recipe
from candle_cli.retrieval.search import SearchOptions, search
from candle_cli.runtime.progress import SILENT
from candle_cli.storage.records import Provenance
from candle_cli.synthetic.synth import synthesise
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.training_data import TrainingData, pair_source

POOL_PHOTOS, TARGET_PHOTOS, STEPS = 300, 24, 100
REFINER = "model.refiner={width=16,encoders=[1,1],middle=1,decoders=[1,1]}"


def lit_pairs(photos, folder, count, seed):
    for number, photo in enumerate(photos):
        path = folder / "photos" / f"{number:04d}.png"
        if not path.exists():
            write_image(path, resize(read_image(photo), (128, 128)))
    synthesise(folder / "photos", folder / "pairs", count=count, seed=seed, material="photos")
    return find_data_set(folder / "pairs").splits["train"]


def run(folder, recipe, init, parts, weights, targets):
    """The last weights, and the scores before and after on the targets, which choose nothing."""
    *sources, validation = (pair_source(part, recipe) for part in (*parts, targets))
    data = TrainingData(sources, {"targets": validation}, (), Provenance(), weights)
    with opening_run("train", [], folder, recipe, RunOptions(resume=True), SILENT) as opened:
        trainer = opened.trainer(data, recipe, init)
        opened.begin()
        before, outcome = trainer.starting_scores(), trainer.run(opened.folder)
    return Checkpoint.read(folder / "last.safetensors"), before, outcome.last


def main(miniature, photos, runs, domains):
    rng = np.random.default_rng(0)
    shuffled = list(rng.permutation(find_images(photos)))
    wanted = [path for path in shuffled if set(domains) & set(path.parts)][:TARGET_PHOTOS]
    others = [path for path in shuffled if path not in wanted]
    targets = lit_pairs(wanted, runs / "targets", 4 * TARGET_PHOTOS, 1)
    relit = lit_pairs(others[:POOL_PHOTOS], runs / "pool", POOL_PHOTOS, 2)
    in_domain = {pair for pair in relit if set(domains) & set(others[int(pair.scene)].parts)}
    table_tops = find_data_set(miniature / "color").splits["train"]
    pool = relit + [replace(pair, scene=f"table-top {pair.scene}") for pair in table_tops]
    extra = lit_pairs(others[POOL_PHOTOS : 2 * POOL_PHOTOS], runs / "extra", POOL_PHOTOS, 3)

    pictures = list_images(runs / "targets/pairs/input")
    searching = SearchOptions(top_k=3, clip="none")
    encoder = load_recipe(RECIPE).model.encoder
    retrieved = search(pictures, pool, encoder, searching, CPU, SILENT).retrieved
    for name, pairs in {"The pool": pool, "Retrieved": retrieved}.items():
        print(f"{name}: {len(pairs)} pairs, {len(in_domain & set(pairs))} of the domain")

    shares, rows = (RETRIEVED_SHARE, 1 - RETRIEVED_SHARE), defaultdict(list)
    rest = [pair for pair in pool if pair not in retrieved]
    for seed in SEEDS:
        run_row(miniature / "color", runs, SHIPPED, seed)
        base = Checkpoint.read(row_folder(runs, SHIPPED, seed) / "last.safetensors")

        def finetune(name, init, parts, weights, *settings, seed=seed):
            brief = finetuning_recipe(init, [f"seed={seed}", f"stages.0.steps={STEPS}", *settings])
            tuned, *scores = run(runs / f"{name}-{seed}", brief, init, parts, weights, targets)
            if name == "random":
                rows["none"].append(scores[0])
            rows[name].append(scores[1])
            return tuned

        drawn = list(np.random.default_rng(seed).permutation(pool))
        finetune("random", base, [drawn[: len(retrieved)], drawn[len(retrieved) :]], shares)
        finetune("retrieved", base, [retrieved, rest], shares)
        mixture = [retrieved, rest, extra], (0.5, 0.1, 0.4)
        mixed = finetune("retrieved and synthetic", base, *mixture)
        finetune("then the joint refiner", mixed, *mixture, REFINER, "stages.0.trains=both")

    digits = {"psnr": 2, "ssim": 3, "colour": 2}
    print_table(
        ["Finetuning", "PSNR", "SSIM", "Colour°"],
        [
            [name, *(spread([row[key] for row in found], n) for key, n in digits.items())]
            for name, found in rows.items()
        ],
    )


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:4]), sys.argv[4:])
