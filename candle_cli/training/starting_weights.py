"""Building a run's model, and loading the weights of `--init` into it."""

import shlex
from collections.abc import Sequence

from torch import nn

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError, counted
from candle_cli.models.config import ModelConfig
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

    # The members' files are needed to start one of them anew, or to see that one has been replaced.
    has_same_members = not recipe.fresh and _arguments(recipe.model) == _arguments(init.config)
    config = recipe.model if has_same_members else recipe.model.model_copy(update={"members": ()})
    model = config.build(encoder, init.weights)
    members = zip(model.members, init.config.members, strict=False)
    if not recipe.fresh and any(new and old and new.sha256 != old.sha256 for new, old in members):
        raise CandleError(
            f"{recipe.model.network.kind} takes in other checkpoints than it did for --init, whose "
            "weights would replace theirs. To use the new ones, name their modules with --fresh"
        )
    for network in declaring(model, "draw_new_weights") if recipe.fresh else ():
        network.draw_new_weights()
    _load(model, init, untrained_prefixes(recipe, init), recipe)
    return model


def _arguments(config: ModelConfig) -> list[object]:
    return [args for each in config.networks.values() if (args := getattr(each, "args", None))]


def has_trained_refiner(recipe: Recipe, init: Checkpoint | None) -> bool:
    """Whether the run starts with a refiner that `init` has trained, in whole or in part."""
    names = (name for name in init.weights if name.startswith("refiner.")) if init else ()
    return bool(recipe.model.refiner) and not all(is_under_any(n, recipe.fresh) for n in names)


def _load(model: Model, init: Checkpoint, untrained: Sequence[str], recipe: Recipe) -> None:
    built = model.state_dict()
    check_prefixes(recipe.fresh, [*built, *init.weights], "--fresh")
    loaded = {key: value for key, value in init.weights.items() if not is_under_any(key, untrained)}
    if recipe.fresh and not loaded:
        raise CandleError(
            f"--fresh {' and '.join(recipe.fresh)} leaves nothing of --init to load. If your "
            "network has a module called backbone, its prefix is backbone.backbone"
        )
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
