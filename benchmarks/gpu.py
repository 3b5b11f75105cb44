"""The `color` network with DINOv3-L on a GPU, file I/O aside. The weights are random.

It needs no network and no data. To try it without a GPU:
    python benchmarks/gpu.py --device cpu --recipe smoke --size 600 400
"""

from functools import partial

import numpy as np
import torch
from harness import best_time, parser, report

from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError
from candle_cli.inference.pipeline import Pipeline
from candle_cli.inference.settings import InferenceSettings
from candle_cli.models.inference_model import InferenceModel
from candle_cli.models.restormer.reference import in_reference_form
from candle_cli.runtime import devices
from candle_cli.training.distributed import ProcessGroup
from candle_cli.training.memory import plan_for_device, random_batch
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.trainer import Trainer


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
    loaded = InferenceModel(config, model.eval(), encoder, device)
    pipeline = Pipeline(loaded, InferenceSettings(mode=mode))
    return cost(lambda: pipeline(image), device)


def training(recipe, model, encoder, device):
    """Each stage's optimiser step, on the plan that `candle train` would make for this device."""
    trainer, figures = Trainer(recipe, model, encoder, ProcessGroup(device)), {}
    plans = plan_for_device(trainer, always_estimate=True)
    for stage, plan in zip(recipe.stages, plans, strict=True):
        trainer.start_stage(stage, plan.checkpoint_activations)
        sizes = [len(part) for part in torch.empty(stage.batch).split(plan.micro_batch)]
        batches = [random_batch(recipe, stage.crop, size, device) for size in sizes]
        lrs = {"backbone": 1e-6, "refiner": 1e-6}
        measured = cost(partial(trainer.train_step, batches, lrs, 0), device)
        figures[stage.name] = measured | {
            "images_per_second": stage.batch / measured["seconds"],
            "micro_batch": plan.micro_batch,
            "checkpoint_activations": plan.checkpoint_activations,
            "planned_gibibytes": plan.gigabytes,
        }
    return figures


def measure(recipe, size, device):
    config = recipe.model
    encoder = Encoder.untrained(config.encoder).to(device)
    image = np.random.default_rng(0).integers(256, size=(*size[::-1], 3), dtype=np.uint8)
    image[: size[1] // 2] //= 2
    figures = {"device": devices.device_name(device)}
    for form, change in (("candle", lambda model: model), ("textbook", in_reference_form)):
        network = change(config.build(encoder)).to(device)
        figures[form] = {
            mode: inference(config, network, encoder, mode, image, device)
            for mode in ("guided", "tiled")
        }
        try:
            figures[form]["training"] = training(recipe, network, encoder, device)
        except CandleError as error:
            figures[form]["training"] = str(error)
    return figures


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--device", default="cuda")
    arguments.add_argument("--recipe", default="color")
    arguments.add_argument("--size", type=int, nargs=2, default=(6000, 4000))
    chosen = arguments.parse_args()
    where = devices.choose_device(chosen.device)
    report(measure(load_recipe(chosen.recipe), chosen.size, where), chosen.json)
