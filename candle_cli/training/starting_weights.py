"""Building a run's model, and loading the weights of `--init` into it."""

import shlex
from collections.abc import Sequence

from torch import nn

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError, counted
from candle_cli.models.contract import declaring
from candle_cli.models.model import Model
from candle_cli.runtime.seeds import seed_everything
from candle_cli.storage.torch_files import load_strictly, misfits
from candle_cli.training.prefixes import check_prefixes, is_under_any, suggest_prefixes
from candle_cli.training.recipe import Recipe
from candle_cli.training.state import SavedRun


def untrained_prefixes(recipe: Recipe, init: Checkpoint) -> list[str]:
    """The parts that do not start from `init`: those of `--fresh`, and a refiner that it lacks."""
    has_new_refiner = recipe.model.refiner and not init.config.refiner
    return [*recipe.fresh, *(["refiner"] if has_new_refiner else [])]


def build_model(
    recipe: Recipe, encoder: Encoder | None, init: Checkpoint | None, saved: SavedRun | None = None
) -> Model:
    """Build the recipe's model. A new run loads the weights of `init` into it."""
    seed_everything(recipe.seed)
    if saved:
        return recipe.model.build(encoder, saved.trainer["model"])
    if not init:
        if recipe.fresh:
            raise CandleError("--fresh starts a part of --init anew; name the weights with --init")
        return recipe.model.build(encoder)

    # A part that starts anew must get its members' weights from their own files.
    untrained = untrained_prefixes(recipe, init)
    config = recipe.model.model_copy(update={"members": ()}) if untrained else recipe.model
    model = config.build(encoder, init.weights)
    for network in declaring(model, "draw_new_weights") if recipe.fresh else ():
        network.draw_new_weights()
    _load(model, init, untrained, recipe)
    return model


def _load(model: Model, init: Checkpoint, untrained: Sequence[str], recipe: Recipe) -> None:
    built = model.state_dict()
    check_prefixes(recipe.fresh, [*built, *init.weights], "--fresh")
    loaded = {key: value for key, value in init.weights.items() if not is_under_any(key, untrained)}
    # `init` may also lack weights that start at zero, since those do not change its output.
    as_built = {
        key: value
        for key, value in built.items()
        if is_under_any(key, untrained)
        or (key not in loaded and not nn.parameter.is_lazy(value) and not value.any())
    }
    mismatch = f"--init does not fit the network of the recipe {recipe.name}"
    if wrong := misfits(built, as_built | loaded):
        (key, problem), fitting = next(iter(wrong.items())), loaded.keys() - wrong.keys()
        prefixes = suggest_prefixes(wrong, fitting)
        flags = shlex.join(word for prefix in prefixes for word in ("--fresh", prefix))
        kept = sum(not is_under_any(each, prefixes) for each in fitting)
        remedy = (
            f"To start that part anew and load the other {counted(kept, 'tensor')}, add {flags}"
        )
        raise CandleError(f"{mismatch}: {key} {problem}" + (f".\n{remedy}" if kept else ""))
    load_strictly(model, as_built | loaded, mismatch)
