"""The memory plans of the paper's recipes and of their finetuning. Needs no GPU and no weights."""

from harness import parser, report

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.imaging.tensors import CPU
from candle_cli.retrieval.finetune import finetuning_recipe
from candle_cli.storage.records import TrainingRecord
from candle_cli.training.distributed import ProcessGroup
from candle_cli.training.memory import GIB, estimate_plans
from candle_cli.training.recipe_io import load_recipe
from candle_cli.training.trainer import Trainer

GPU_SIZES = (16, 24, 80)


def cell(plan):
    return f"{plan.micro_batch}{'*' * plan.checkpoint_activations}, {plan.gigabytes:.1f} GiB"


def measure(name):
    recipe, figures = load_recipe(name), {}
    model = recipe.model.build(recipe.model.meta_encoder())
    trained = Checkpoint(recipe.model, {}, TrainingRecord(recipe=recipe.document()))
    for each in (recipe, finetuning_recipe(trained)):
        trainer = Trainer(each, model, None, ProcessGroup(CPU))
        trainer.precision = "bf16"
        by_size = [estimate_plans(trainer, size * GIB) for size in GPU_SIZES]
        for stage, row in zip(each.stages, zip(*by_size, strict=True), strict=True):
            figures[stage.name] = dict(zip(GPU_SIZES, map(cell, row), strict=True))
    return figures


if __name__ == "__main__":
    chosen = parser(__doc__).parse_args()
    report({name: measure(name) for name in ("color", "white", "densesr")}, chosen.json)
