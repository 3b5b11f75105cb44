"""`candle download`: filling the caches, so that a machine without a network can do the work."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from candle_cli.analysis.inventory import is_recipe, open_model
from candle_cli.encoders import pretrained
from candle_cli.encoders.depth import fetch_depth_model
from candle_cli.errors import CandleError
from candle_cli.metrics.perceptual import fetch_metric_weights
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.progress import Progress
from candle_cli.storage.torch_files import read_weights


def download_for(
    names: Sequence[str],
    overrides: Sequence[str],
    code: Sequence[str],
    metric_weights: Path | None,
    progress: Progress,
) -> tuple[dict[str, str], dict[str, str]]:
    """Get all that these recipes and checkpoints need. One failure does not stop the rest.

    Returns the path of each network that is now on the disk, and the error of each that is not.
    """
    if overrides and not any(map(is_recipe, names)):
        raise CandleError("--set changes recipes, and you have named none")
    models = [open_model(name, overrides, code, progress)[0] for name in names]
    fetchers = _fetchers(models, metric_weights)
    ready, failed = {}, {}
    for number, (name, fetch) in enumerate(fetchers.items(), 1):
        progress.line(f"{number}/{len(fetchers)} {name}")
        try:
            ready[name] = str(_checked(fetch()))
        except CandleError as error:
            failed[name] = str(error)
    return ready, failed


def _checked(path: Path) -> Path:
    """Open a file of weights, or a model's folder. A copy may be empty, cut off or a login page."""
    files = [path]
    if path.is_dir():
        files = [*path.glob("*.safetensors")] or [path / "pytorch_model.bin"]
        for config in path.glob("*.json"):
            try:
                json.loads(config.read_bytes())
            except ValueError as error:
                raise CandleError(f"{config} is not JSON; delete it, and try again") from error
    for file in files:
        try:
            read_weights(file)
        except CandleError as error:
            raise CandleError(f"{error}. Delete it, and try again") from error
    return path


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
