"""Samples per second in the main stage of candle-small's training, on one core.

It times the parts of a step, and then the step with and without its two savings: a token for each
13 px instead of each 10, and keeping small activations instead of computing them again.
"""

import os
from pathlib import Path
from unittest.mock import patch

os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # As the candle command does.

import torch
from harness import best_time, parser, report

from candle_cli.models.priors import Priors
from candle_cli.models.restormer import layers
from candle_cli.training.losses import TERMS, Loss, Prediction
from candle_cli.training.recipe_io import load_recipe

RECIPE = Path(__file__).resolve().parent.parent / "weights/candle-small.toml"


def measure():
    torch.set_num_threads(1)
    recipe = load_recipe(RECIPE)
    stage, encoder = recipe.stages[0], recipe.model.load_encoder()
    model, loss = recipe.model.build(encoder), Loss(recipe.loss, lambda kind, _: TERMS[kind])
    optimisers = recipe.optimiser.build(model)
    image, gt = torch.rand(2, stage.batch, 3, stage.crop, stage.crop)

    def parts(grid):
        priors = Priors(encoder(image, grid))
        steps = {
            "encoder": lambda: encoder(image, grid),
            "network": lambda: loss(Prediction(model(image, priors), image), gt)[0].backward(),
            "optimiser": lambda: [optimiser.step() for optimiser in optimisers],
        }
        times = {name: best_time(step, 4) / stage.batch for name, step in steps.items()}
        milliseconds = {f"{name}_ms_per_sample": 1000 * time for name, time in times.items()}
        return milliseconds | {"samples_per_second": 1 / sum(times.values())}

    with patch.object(layers, "_MIN_RECOMPUTED_VALUES", 0):
        without = parts(stage.crop // 10)
    return {"without the savings": without, "with them": parts(stage.grid)}


if __name__ == "__main__":
    as_json = parser(__doc__).parse_args().json
    report(measure(), as_json)
