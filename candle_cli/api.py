"""The public Python API: `load`, `module`, `train`, `score` and `PairedDataset`.

Each function turns its arguments into the library's types and calls the code behind the command of
the same name. The heavy imports are inside the functions, so `import candle_cli` stays quick.
"""

import json
import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from candle_cli.doubts import allowing
from candle_cli.errors import CandleError
from candle_cli.runtime.progress import Progress

if TYPE_CHECKING:
    from torch import nn

    from candle_cli.checkpoints.assets import Assets
    from candle_cli.inference.loaded_model import LoadedModel
    from candle_cli.inference.module import RestoringModule
    from candle_cli.metrics.lookup import MetricLike
    from candle_cli.models.inference_model import InferenceModel
    from candle_cli.training.dataset import PairedDataset as PairedDataset

PathLike: TypeAlias = str | os.PathLike[str]


class _AsWarnings(Progress):
    """Turns the notes that a command would print into Python warnings."""

    def notice(self, message: str) -> None:
        warnings.warn(message, stacklevel=2)


WARN = _AsWarnings()


def load(
    weights: "PathLike | nn.Module | None" = None,
    *,
    device: str = "auto",
    encoder: str | None = None,
    encoder_weights: PathLike | None = None,
    depth_model: PathLike | None = None,
    code: PathLike | Sequence[PathLike] = (),
    allow: str | Sequence[str] = (),
    **settings: Any,
) -> "LoadedModel":
    """Load a checkpoint file, a bundled model or an `nn.Module`. The default is `candle-small`.

    Returns a function that restores an RGB array, an image file or a batch of tensors. The other
    arguments are flags of `candle infer`, such as `strength` and `tta`. `encoder` names the encoder
    for a module that takes tokens. A module is not copied, and it stays on its device unless
    `device` names another.
    """
    from torch import nn

    from candle_cli.checkpoints.checkpoint import open_checkpoint
    from candle_cli.inference.loaded_model import LoadedModel
    from candle_cli.inference.pipeline import Pipeline
    from candle_cli.inference.settings import InferenceSettings
    from candle_cli.runtime.devices import choose_device

    chosen = InferenceSettings.parse(settings, "load")
    assets = _assets(encoder_weights, depth_model, code)
    if isinstance(weights, nn.Module):
        return LoadedModel(Pipeline(_wrap_module(weights, encoder, assets, device), chosen), WARN)

    if not isinstance(weights, str | os.PathLike | None):
        kind = type(weights).__name__
        raise CandleError(f"load takes a file, a bundled name or an nn.Module, and got a {kind}")
    if encoder:
        raise CandleError("a checkpoint names its own encoder; encoder= is for an nn.Module")
    with allowing(allow):
        checkpoint = open_checkpoint(os.fspath(weights) if weights else None, assets, WARN)
    has_maps = checkpoint.geometry == "normals"  # Normal maps can only come with each call.
    model = checkpoint.build(choose_device(str(device)), has_maps=has_maps)
    return LoadedModel(Pipeline(model, chosen), WARN)


def module(
    weights: PathLike | None = None,
    *,
    encoder_weights: PathLike | None = None,
    depth_model: PathLike | None = None,
    code: PathLike | Sequence[PathLike] = (),
    allow: str | Sequence[str] = (),
) -> "RestoringModule":
    """Any weights as an `nn.Module` with its encoder inside, on the CPU and in eval mode.

    It maps B×3×H×W in [0, 1] to the same shape, and passes gradients. The arguments are flags of
    `candle infer`. The default is `candle-small`.
    """
    from candle_cli.checkpoints.checkpoint import open_checkpoint
    from candle_cli.inference.module import build_module

    if not isinstance(weights, str | os.PathLike | None):
        raise CandleError(f"module takes a file or a name, and got a {type(weights).__name__}")
    name = os.fspath(weights) if weights else None
    assets = _assets(encoder_weights, depth_model, code)
    with allowing(allow):
        return build_module(lambda: open_checkpoint(name, assets, WARN))


def train(
    data: PathLike | Sequence[PathLike],
    output: PathLike,
    recipe: str | Path | Mapping[str, Any] | None = None,
    *,
    overrides: Sequence[str] = (),
    init: PathLike | None = None,
    fresh: str | Sequence[str] = (),
    code: PathLike | Sequence[PathLike] = (),
    encoder_weights: PathLike | None = None,
    depth_model: str | None = None,
    allow: str | Sequence[str] = (),
    progress: Progress = WARN,
    metric_weights: PathLike | None = None,
    **options: Any,
) -> dict[str, Any] | None:
    """Train on one data set or several, and return what `candle train --json` prints.

    `recipe` is a built-in name, a file, or a dict of settings. The other arguments are the
    command's flags, and `overrides` holds each `--set`. With several devices, the calling script
    is started again for each device, and every process but the main one gets None.
    """
    from candle_cli.training.options import RunOptions
    from candle_cli.training.setup import run_training

    chosen = RunOptions.parse(
        options | {"metric_weights": _metric_weights(metric_weights)}, "train"
    )
    with allowing(allow):
        return run_training(
            [Path(folder) for folder in _one_or_many(data)],
            Path(output),
            recipe,
            overrides=_one_or_many(overrides),
            init=os.fspath(init) if init else None,
            fresh=_one_or_many(fresh),
            assets=_assets(encoder_weights, depth_model, code),
            options=chosen,
            progress=progress,
        )


def score(
    prediction: PathLike,
    gt: PathLike,
    *,
    metrics: "str | Iterable[MetricLike] | None" = None,
    against: PathLike | Sequence[PathLike] = (),
    metric_weights: PathLike | None = None,
    device: str = "auto",
    allow: str | Sequence[str] = (),
    progress: Progress | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Score a folder or a zip of results against a folder of ground truth images.

    Returns the document of `candle score --json`, in which a value that is infinite or was not
    computed is None. The arguments are that command's flags. `metrics` may also hold functions of
    two float32 RGB arrays. Without `progress`, the command's notes become Python warnings.
    """
    from candle_cli.scoring.score import score_document, score_folders
    from candle_cli.scoring.scorer import Scorer
    from candle_cli.scoring.settings import ScoreOptions
    from candle_cli.storage.files import to_json

    text, listed = (metrics, None) if isinstance(metrics, str) else (None, metrics)
    runs = [against] if isinstance(against, str | os.PathLike) else against
    first, *others = (r if isinstance(r, str) else Path(r) for r in (prediction, *runs))
    chosen = ScoreOptions.parse(settings | {"metrics": text, "against": others}, "score")
    scorer = Scorer(chosen, _metric_weights(metric_weights), device, listed)
    with allowing(allow):
        comparison = score_folders(first, Path(gt), scorer, chosen, progress or WARN)
    return dict(json.loads(to_json(score_document(comparison))))


def __getattr__(name: str) -> Any:
    """`PairedDataset` is a torch `Dataset`, so it is imported on first use."""
    if name != "PairedDataset":
        raise AttributeError(f"candle_cli has no attribute {name!r}")
    from candle_cli.training.dataset import PairedDataset

    return PairedDataset


def _wrap_module(
    module: "nn.Module", encoder: str | None, assets: "Assets", device: str
) -> "InferenceModel":
    from candle_cli.models.config import ModelConfig
    from candle_cli.models.inference_model import InferenceModel
    from candle_cli.runtime.devices import choose_device

    settings = {
        "encoder": {"file": assets.encoder_weights} | ({"name": encoder} if encoder else {}),
        "depth": {"model": assets.depth_model} if assets.depth_model else {},
    }
    parameter = next(module.parameters(), None) if device == "auto" else None
    chosen = choose_device(str(device)) if parameter is None else parameter.device
    return InferenceModel.from_module(module, ModelConfig.parse(settings, "load"), chosen)


def _assets(
    encoder_weights: PathLike | None,
    depth_model: PathLike | None,
    code: PathLike | Sequence[PathLike],
) -> "Assets":
    from candle_cli.checkpoints.assets import Assets

    depth = os.fspath(depth_model) if depth_model else None
    files = tuple(_one_or_many(code))
    return Assets(encoder_weights=_path(encoder_weights), depth_model=depth, code=files)


def _metric_weights(given: PathLike | None) -> Path | None:
    return _path(given or os.environ.get("CANDLE_METRIC_WEIGHTS"))


def _path(location: PathLike | None) -> Path | None:
    return Path(location) if location else None


def _one_or_many(given: PathLike | Sequence[PathLike]) -> list[str]:
    return [
        os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)
    ]
