"""`candle train` as a function."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.bundled import find_weights
from candle_cli.checkpoints.loading import open_checkpoint
from candle_cli.errors import CandleError
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training import launch
from candle_cli.training.continuation import locations, resumed_recipe, starting_recipe
from candle_cli.training.dry_run import dry_run as check_and_plan
from candle_cli.training.recipe_documents import RecipeLike

PathLike = str | Path


def train(
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    recipe: RecipeLike | None = None,
    *,
    overrides: Sequence[str] = (),
    init: PathLike | None = None,
    code: PathLike | Sequence[PathLike] = (),
    encoder_weights: PathLike | None = None,
    depth_model: str | None = None,
    metric_weights: PathLike | None = None,
    device: str = "auto",
    devices: int = 1,
    nodes: int = 1,
    workers: int | None = None,
    resume: bool = False,
    overwrite: bool = False,
    compiled: bool = False,
    dry_run: bool = False,
    memory: float | None = None,
    progress: Progress = SILENT,
) -> dict[str, Any] | None:
    """Train on one data set or several, and return what `candle train --json` prints.

    `recipe` is a built-in name, a file, or a dict of a recipe's settings. The other arguments are
    the command's flags; `overrides` holds each `--set`. With several devices the calling script
    is started again for each, and all but the main process get None.
    """
    if memory is not None and not (dry_run and memory > 0):
        raise CandleError("memory is the GiB of a card to plan for, in a dry run")
    folders, folder = [Path(each) for each in _listed(data)], Path(output)
    sources = [str(each) for each in _listed(code)]
    weights = Path(metric_weights) if metric_weights else None
    options = launch.RunOptions(
        device, devices, nodes, workers, resume, weights, overwrite, compiled
    )
    encoder = Path(encoder_weights) if encoder_weights else None
    changes = [*_listed(overrides), *locations(encoder, depth_model)]

    start = None
    if saved := options.saved_in(folder):
        settings = resumed_recipe(saved[0].recipe, recipe, changes, sources)
    else:
        start = open_checkpoint(init, encoder, depth_model, progress=progress) if init else None
        settings = starting_recipe(recipe, start, changes, sources)
    if dry_run:
        plan = check_and_plan(folders, folder, settings, start, options, memory, progress, saved)
        return plan | {"output": str(folder)}
    read = [find_weights(init)] if start else []
    outcome = launch.train(
        folders, folder, settings, start, options, progress, also_read=read, saved=saved
    )
    return asdict(outcome) | {"output": str(folder)} if outcome else None


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Path) else list(given)
