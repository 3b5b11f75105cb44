"""`candle train` as a function."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.assets import Assets
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.training.recipe_io import RecipeLike
from candle_cli.training.setup import RunOptions, run_training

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
    assets = Assets(
        Path(encoder_weights) if encoder_weights else None,
        depth_model,
        [str(each) for each in _listed(code)],
    )
    options = RunOptions(
        device=device,
        devices=devices,
        nodes=nodes,
        workers=workers,
        resume=resume,
        overwrite=overwrite,
        compiled=compiled,
        metric_weights=Path(metric_weights) if metric_weights else None,
        dry_run=dry_run,
        memory=memory,
    )
    return run_training(
        [Path(each) for each in _listed(data)],
        Path(output),
        recipe,
        overrides=_listed(overrides),
        init=init,
        assets=assets,
        options=options,
        progress=progress,
    )


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | Path) else list(given)
