"""What the frozen encoder costs in training, with one crop from each image and with several.

It counts the arithmetic in the first stage of `color`, and times experiments/small.toml.
"""

from pathlib import Path

import numpy as np
import torch
from harness import parser, report, run_candle, scratch
from torch.utils.flop_counter import FlopCounterMode

from candle_cli.imaging.tensors import CPU
from candle_cli.imaging.writing import write_image
from candle_cli.training.augmentation import Augmentation, AugmentPart
from candle_cli.training.memory import random_batch
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.samples import POOL, Crops, Request
from candle_cli.training.state import read_saved_run
from candle_cli.training.tokens import TokenCache, priors_of
from candle_cli.training.training_data import gather

SMALL = Path(__file__).resolve().parent.parent / "experiments/small.toml"
META = torch.device("meta")


def write_pairs(count):
    rng = np.random.default_rng(0)
    for name in (f"data/{role}/{n}.bmp" for role in ("input", "gt") for n in range(count)):
        write_image(Path(name), rng.integers(256, size=(96, 96, 3), dtype=np.uint8))


def encodings_per_sample(per_image):
    """Counted on the real stream of crops, with no memory for keeping tokens between epochs."""
    sources = gather([Path("data")], load_recipe(SMALL)).training
    crops, cache, calls = (
        Crops(sources, (), 48, 0, Augmentation(AugmentPart(kind="d4")), per_image),
        TokenCache(0),
        [],
    )

    def encode(images, grid):
        calls.append(len(images))
        return [images]

    samples = 2 * POOL * per_image
    for step in range(samples // 4):
        for batch in crops.micro_batches(Request(step, range(4 * step, 4 * step + 4), 4)):
            priors_of(batch.to(CPU), encode, cache=cache)
    return sum(calls) / samples


def arithmetic():
    recipe = load_recipe("color")
    stage, encoder = recipe.stages[0], recipe.model.meta_encoder()
    with META:
        model = recipe.model.build(encoder)
    batch = random_batch(recipe, stage.crop, 1, META)
    with FlopCounterMode(display=False) as counter:
        priors = priors_of(batch, encoder)
        per_image = counter.get_total_flops() / 2e9
        model(batch.input, priors, False)
        # The backward pass takes twice the forward pass. Recomputed activations are not counted.
        network = 3 * (counter.get_total_flops() / 2e9 - per_image)
    figures = {"network_gmacs": network}
    for crops in (1, recipe.crops_per_image(stage)):
        gmacs = per_image * encodings_per_sample(crops)
        figures[f"{crops} crops"] = {"encoder_gmacs": gmacs, "fraction": gmacs / (gmacs + network)}
    return figures


def samples_per_second(crops):
    settings = ["stages.0.steps=18", f"data.crops_per_image={crops}", "data.validation_share=0"]
    flags = [word for setting in settings for word in ("--set", setting)]
    run_candle(f"train data -o run{crops} --device cpu --recipe", SMALL, *flags)
    return read_saved_run(Path(f"run{crops}")).state.history[-1]["samples_per_second"]


if __name__ == "__main__":
    chosen = parser(__doc__).parse_args()
    with scratch():
        write_pairs(320)
        counts = (1, load_recipe(SMALL).data.crops_per_image)
        figures = {
            "color, first stage, for each sample": arithmetic(),
            "small.toml, samples per second": {f"{n} crops": samples_per_second(n) for n in counts},
        }
    report(figures, chosen.json)
