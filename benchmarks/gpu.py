"""The `color` network with DINOv3-L on a GPU, file I/O aside. The weights are random.

It needs no network and no data. To try it without a GPU:
    python benchmarks/gpu.py --device cpu --recipe smoke --size 600 400 --crop 64
"""

import numpy as np
import torch
from harness import best_time, parser, report

from candle_cli.encoders.dino import Encoder
from candle_cli.inference.pipeline import Pipeline
from candle_cli.inference.restorer import NetworkRestorer
from candle_cli.inference.settings import InferenceSettings
from candle_cli.models.restormer.reference import in_reference_form
from candle_cli.runtime import devices
from candle_cli.training.recipe_files import load_recipe
from candle_cli.training.step import TrainingStep


def cost(function, device):
    def synchronised():
        function()
        devices.synchronise(device)

    synchronised()
    if device.type != "cuda":
        return {"seconds": best_time(synchronised)}
    torch.cuda.reset_peak_memory_stats(device)
    seconds = best_time(synchronised)
    return {"seconds": seconds, "gigabytes": torch.cuda.max_memory_allocated(device) / 1e9}


def inference(config, model, encoder, mode, image, device):
    restorer, settings = NetworkRestorer(model.eval(), encoder), InferenceSettings(mode=mode)
    pipeline = Pipeline(restorer, config.working_size, config.tile, settings, device)
    return cost(lambda: pipeline(image), device)


def training(recipe, model, encoder, crop, device):
    learner = TrainingStep(recipe, model, encoder, None, device)
    learner.begin(recipe.stages[0])
    shape = (learner.stage.batch, 3, crop, crop)
    batch = {side: torch.rand(shape, device=device) for side in ("input", "truth")}

    def step():
        model.zero_grad()
        learner.accumulate(batch)
        learner.update(1e-6, 0)

    figures = cost(step, device)
    return figures | {"images_per_second": shape[0] / figures["seconds"]}


def measure(recipe, size, crop, device):
    encoder = Encoder.untrained(recipe.model.encoder).to(device)
    config = recipe.model.model_copy(update={"refiner": None})
    model = config.build(encoder).to(device)
    image = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    image[: size[1] // 2] //= 2
    figures = {"device": devices.device_name(device)}
    for form, network in (("candle", model), ("textbook", in_reference_form(model))):
        figures[form] = {
            mode: inference(config, network, encoder, mode, image, device)
            for mode in ("guided", "tiled")
        }
        try:
            figures[form]["training"] = training(recipe, network, encoder, crop, device)
        except torch.OutOfMemoryError:
            figures[form]["training"] = "out of memory"
    return figures


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--device", default="cuda")
    arguments.add_argument("--recipe", default="color")
    arguments.add_argument("--size", type=int, nargs=2, default=(6000, 4000))
    arguments.add_argument("--crop", type=int, default=512)
    chosen = arguments.parse_args()
    where = devices.choose_device(chosen.device)
    report(measure(load_recipe(chosen.recipe), chosen.size, chosen.crop, where), chosen.json)
