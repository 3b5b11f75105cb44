"""`candle download`: filling the caches, so that a machine without a network can do the work."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from candle_cli.checkpoints.assets import DEFAULT_MODEL, Assets, bundled_models
from candle_cli.checkpoints.checkpoint import open_checkpoint
from candle_cli.encoders import pretrained
from candle_cli.encoders.depth import fetch_depth_model
from candle_cli.errors import CandleError
from candle_cli.metrics.perceptual import fetch_metric_weights
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training.recipe_io import bundled_recipes, load_recipe


@dataclass
class Downloads:
    ready: dict[str, str] = field(default_factory=dict)
    """Each pretrained network that is now on the disk, and its path."""
    failed: dict[str, str] = field(default_factory=dict)
    """Each one that is not, and why."""


def download_for(
    names: Sequence[str],
    overrides: Sequence[str] = (),
    code: Sequence[str] = (),
    metric_weights: Path | None = None,
    progress: Progress = SILENT,
) -> Downloads:
    """Get all that these recipes and checkpoints need. One failure does not stop the rest."""
    if overrides and not any(map(_is_recipe, names)):
        raise CandleError("--set changes recipes, and you have named none")
    models = [_model_of(name, overrides, code, progress) for name in names or [DEFAULT_MODEL]]
    fetchers = _fetchers(models, metric_weights)
    downloads = Downloads()
    for number, (name, fetch) in enumerate(fetchers.items(), 1):
        progress.line(f"{number}/{len(fetchers)} {name}")
        try:
            downloads.ready[name] = str(fetch())
        except CandleError as error:
            downloads.failed[name] = str(error)
    return downloads


def _is_recipe(name: str) -> bool:
    return name in bundled_recipes() or name.lower().endswith((".toml", ".json"))


def _model_of(
    name: str, overrides: Sequence[str], code: Sequence[str], progress: Progress
) -> ModelConfig:
    if _is_recipe(name):
        return load_recipe(name, overrides).model
    if name not in bundled_models() and not Path(name).exists():
        known = ", ".join([*bundled_models(), *bundled_recipes()])
        raise CandleError(f"{name} is not a file, or one of {known}")
    return open_checkpoint(name, Assets(code=code), progress).config


def _fetchers(
    models: Sequence[ModelConfig], metric_weights: Path | None
) -> dict[str, Callable[[], Path]]:
    """For each pretrained network, a function that finds or downloads it."""
    fetchers: dict[str, Callable[[], Path]] = {}
    for model in models:
        # `finetune` retrieves with the model's encoder, or with DINOv2 if the model has none.
        name, file = pretrained.DINOV2_SMALL, None
        if model.uses_encoder:
            name, file = model.encoder.name, model.encoder.file
        fetchers[str(file or name)] = partial(pretrained.find_encoder_weights, name, file)
        if depth := model.used_depth:
            fetchers[depth.model] = partial(fetch_depth_model, depth.model)
    fetchers[pretrained.CLIP] = partial(pretrained.find_encoder_weights, pretrained.CLIP)
    for name in ("alexnet", "inception"):
        fetchers[name] = partial(fetch_metric_weights, name, metric_weights, show_progress=True)
    return fetchers
