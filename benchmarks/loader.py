"""The training loader alone on one core, and the start of a run on long file lists."""

import json
import os
from pathlib import Path

import cv2
import numpy as np
import torch
from harness import best_time, parser, report, run_candle, run_python, scratch

from candle_cli.imaging.tensors import CPU
from candle_cli.imaging.writing import write_image
from candle_cli.training.augmentation import Augmentation, AugmentPart
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.samples import Crops, Request
from candle_cli.training.training_data import gather

LIGHTS_PER_SCENE = 40


def write_set(root, scenes, size):
    """In CL3AN's layout. A scene's inputs are links to its truth."""
    rng = np.random.default_rng(0)
    for scene in range(scenes):
        gt = Path(root, f"Train/GT/{scene}_GT.png")
        write_image(gt, rng.integers(256, size=(*size[::-1], 3), dtype=np.uint8))
        Path(root, f"Train/IN_CR/{scene}").mkdir(parents=True)
        for light in range(LIGHTS_PER_SCENE):
            os.link(gt, Path(root, f"Train/IN_CR/{scene}/{scene}_{light}_IN.png"))


def crops_per_second(per_image):
    """512 px crops, each with its whole image, as in the second stage of `color`."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    sources, count = gather([Path("ready")], load_recipe("color")).training, 144

    def load():
        crops = Crops(sources, (), 512, 0, Augmentation(AugmentPart(kind="d4")), per_image)
        for step in range(count // 4):
            crops.micro_batches(Request(step, range(4 * step, 4 * step + 4), 4))[0].to(CPU)

    return count / best_time(load)


def start_up(pairs):
    write_set(f"set{pairs}", pairs // LIGHTS_PER_SCENE, (16, 16))
    cost = run_python(__file__, "--gather", f"set{pairs}")
    return {"seconds": json.loads(cost.out), "gigabytes": cost.gigabytes}


if __name__ == "__main__":
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the candle command does.
    arguments = parser(__doc__)
    arguments.add_argument("--gather", type=Path, help="time the start on this data set alone")
    chosen = arguments.parse_args()
    if chosen.gather:
        print(best_time(lambda: gather([chosen.gather], load_recipe("color")), 1))
    else:
        with scratch():
            write_set("raw", 3, (1024, 768))
            run_candle("prepare raw -o ready")
            counts = (1, load_recipe("color").data.crops_per_image)
            figures = {f"crops per second, {n} per image": crops_per_second(n) for n in counts}
            figures |= {f"start, {pairs} pairs": start_up(pairs) for pairs in (4_000, 40_000)}
        report(figures, chosen.json)
