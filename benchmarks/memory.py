"""The memory plans of the paper's recipes and of their finetuning. Needs no GPU and no weights."""

from harness import parser, report

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.retrieval.finetune import finetuning_recipe
from candle_cli.storage.records import TrainingRecord
from candle_cli.training.dry_run import plan_for_card
from candle_cli.training.recipe_files import load_recipe

CARDS = (16, 24, 80)


def describe(fit):
    return f"{fit.micro_batch}{'*' * fit.checkpoint_activations}, {fit.gigabytes:.1f} GiB"


def plans(name):
    recipe, figures = load_recipe(name), {}
    model = recipe.model.build(recipe.model.meta_encoder())
    trained = Checkpoint(recipe.model, {}, TrainingRecord(recipe=recipe.document()))
    for each in (recipe, finetuning_recipe(trained)):
        by_card = [plan_for_card(each, model, card) for card in CARDS]
        for stage, fits in zip(each.stages, zip(*by_card, strict=True), strict=True):
            figures[stage.name] = dict(zip(CARDS, map(describe, fits), strict=True))
    return figures


if __name__ == "__main__":
    chosen = parser(__doc__).parse_args()
    report({name: plans(name) for name in ("color", "white", "densesr")}, chosen.json)
