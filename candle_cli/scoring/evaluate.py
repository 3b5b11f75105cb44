"""`candle evaluate`: run each checkpoint with each choice of settings on one split, and rank."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from candle_cli.checkpoints.assets import NO_ASSETS, Assets
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.checkpoints.local_files import without_paths
from candle_cli.data.dataset import VALIDATION_SHARE, find_data_set
from candle_cli.data.guess.names import split_of
from candle_cli.data.manifest import MANIFEST
from candle_cli.data.pairs import Pair, native_pairs, origin_of
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.files import check_same_size
from candle_cli.imaging.io import read_header
from candle_cli.inference.pipeline import Pipeline
from candle_cli.inference.settings import InferenceSettings, as_flags
from candle_cli.metrics.protocols import NTIRE, Protocol
from candle_cli.runtime.devices import choose_device, device_name
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.user_code import CodeFiles
from candle_cli.scoring.cache import CachingScorer, RestorePair, metric_cache_keys
from candle_cli.scoring.ranking import Candidate, Ranking, ScoredSplit, recipe_differences
from candle_cli.scoring.scorer import Scorer
from candle_cli.storage.files import WriteError
from candle_cli.storage.records import TrainingRecord

SplitName = Literal["val", "test", "all"]


@dataclass(frozen=True)
class EvaluationOptions:
    split: SplitName = "val"
    metrics: Sequence[str] | None = None
    protocol: Protocol = NTIRE
    device: str = "auto"
    metric_weights: Path | None = None
    assets: Assets = NO_ASSETS
    reuse: bool = True
    """Whether to use the scores that earlier runs left in the cache."""


def rank_checkpoints(
    names: Sequence[str],
    data: Path,
    variants: Sequence[InferenceSettings],
    options: EvaluationOptions,
    progress: Progress = SILENT,
) -> Ranking:
    """A checkpoint that cannot be opened is an error. One that cannot run is listed as failed."""
    device = choose_device(options.device)
    scorer = Scorer(options.protocol, options.metrics, options.metric_weights, options.device)
    trainings, recipes = {}, {}
    # Each checkpoint is opened again below, so that only one is in memory at a time.
    for name in dict.fromkeys(names):
        checkpoint = open_checkpoint(name, options.assets, progress)
        trainings[name], recipes[name] = checkpoint.training, _recipe_as_trained(checkpoint)
    split = _choose_split(data, options.split, trainings, progress)
    check_same_size([(pair.input, pair.gt) for pair in split.pairs], progress)
    scorer.check_sizes({pair.name: read_header(pair.gt).size for pair in split.pairs})
    scorer.load()
    keys = metric_cache_keys(scorer, options.metrics or (), options.metric_weights)
    caching = CachingScorer(split.pairs, scorer, keys, reuse=options.reuse, progress=progress)
    # Scoring the inputs first reads every file, so a damaged one is not blamed on a model.
    inputs = caching.score("inputs", None, lambda: lambda _, image: (image, 0.0)).scores

    candidates, failed = [], {}
    for name in trainings:
        checkpoint = open_checkpoint(name, options.assets)
        maps = _maps(split, checkpoint.geometry)
        code = CodeFiles.of(checkpoint.code).hashes()
        identity = [checkpoint.sha256, checkpoint.sources, code, bool(maps), device_name(device)]
        trained_on = _count_trained_on(split, trainings[name])
        for settings, label in zip(variants, _labels(variants), strict=True):
            title = f"{name} {label}".rstrip()
            load = partial(_load_model, checkpoint, settings, device, maps, progress)
            try:
                measured = caching.score(title, [*identity, settings.document()], load)
            except WriteError:
                raise
            except CandleError as error:
                failed[title] = str(error)
                continue
            command = _infer_command(
                name, checkpoint, settings, options.assets, has_maps=bool(maps)
            )
            candidates.append(Candidate(name, title, settings, command, measured, trained_on))
    if not candidates:
        raise CandleError(name_some((f"{title}: {why}" for title, why in failed.items()), 2))
    if reused := sum(candidate.measured.reused for candidate in candidates):
        total = len(candidates) * len(split.pairs)
        progress.notice(f"reused the cached scores of {reused} of the {total} results")
    ran = {candidate.weights: recipes[candidate.weights] for candidate in candidates}
    return Ranking(split, scorer, inputs, candidates, recipe_differences(ran), failed)


def _choose_split(
    data: Path, name: SplitName, trainings: Mapping[str, TrainingRecord], progress: Progress
) -> ScoredSplit:
    """The pairs to score. `val` means the pairs that training validates on."""
    root, part = data, None
    if (data.resolve().parent / MANIFEST).is_file():  # One split, such as ready/val.
        root, part = data.resolve().parent, data.resolve().name
    data_set = find_data_set(root, progress=progress)
    splits = data_set.splits
    own_name = split_of(data.resolve().name)
    if part in splits:
        pairs = splits[str(part)]
    elif name == "all" or (own_name in ("val", "test") and len(splits) == 1):
        pairs = [pair for each in splits.values() for pair in each]
    elif splits.get(name):
        pairs = splits[name]
    elif name == "val" and splits.get("train"):
        training, pairs = data_set.for_training(_validation_fraction(list(trainings.values())))
        if not pairs:
            raise CandleError(f"{data} holds one scene, so none is held out; add --split all")
        progress.notice(
            f"{data} has no validation split, so the {counted(len(pairs), 'pair')} that training "
            f"holds out are scored; --split all scores all {len(training) + len(pairs)}"
        )
    else:
        raise CandleError(f"{data} has no {name} split, only {' and '.join(splits)}; see --split")
    return ScoredSplit(data, native_pairs(pairs, progress))


def _validation_fraction(trainings: Sequence[TrainingRecord]) -> float:
    """The smallest fraction that any candidate held out. The others held out those scenes too."""
    fractions = (each.recipe.get("data", {}).get("validation_share") for each in trainings)
    return min(filter(None, fractions), default=VALIDATION_SHARE)


def _count_trained_on(split: ScoredSplit, training: TrainingRecord) -> int:
    """The number of pairs whose ground truth the checkpoint lists as training data."""
    seen = tuple(training.trained_on)
    return sum(origin_of(pair).startswith(seen) for pair in split.pairs) if seen else 0


def _recipe_as_trained(checkpoint: Checkpoint) -> dict[str, Any]:
    """The recipe, with the model as it was saved, and the training data and step count."""
    training = checkpoint.training
    return training.recipe | {
        "model": without_paths(checkpoint.config.document()),
        "trained": {"data": list(training.data), "steps": training.steps},
    }


def _maps(split: ScoredSplit, geometry: str) -> dict[Pair, Path]:
    """The data set's depth or normal maps, if the model takes them and every pair has one."""
    maps = {
        pair: {"depth": pair.depth, "normals": pair.normal}.get(geometry) for pair in split.pairs
    }
    if geometry == "normals" and (lacking := [pair.name for pair in maps if not maps[pair]]):
        raise CandleError(f"normal guidance needs a map in normal/ for {name_some(lacking)}")
    return {pair: path for pair, path in maps.items() if path} if all(maps.values()) else {}


def _labels(variants: Sequence[InferenceSettings]) -> list[str]:
    """A label for each variant: the flags that differ between the variants."""
    documents = [variant.model_dump() for variant in variants]
    varied = [key for key in documents[0] if len({each[key] for each in documents}) > 1]
    return [" ".join(as_flags({key: each[key] for key in varied})) for each in documents]


def _load_model(
    checkpoint: Checkpoint,
    settings: InferenceSettings,
    device: torch.device,
    maps: dict[Pair, Path],
    progress: Progress,
) -> RestorePair:
    pipeline = Pipeline(checkpoint.build(device, has_maps=bool(maps)), settings)

    def restore(pair: Pair, image: Image) -> tuple[Image, float]:
        result, record = pipeline.run(image, np.uint8, maps.get(pair))
        for note in record.notes:
            progress.notice(f"{pair.input}: {note}")
        return result, record.seconds or 0.0

    return restore


def _infer_command(
    name: str,
    checkpoint: Checkpoint,
    settings: InferenceSettings,
    assets: Assets,
    *,
    has_maps: bool,
) -> str:
    config = checkpoint.config
    flags: dict[str, Any] = {
        "weights": name,
        **settings.model_dump(exclude_defaults=True),
        "code": list(checkpoint.code),
        "encoder_weights": assets.encoder_weights if config.uses_encoder else None,
        "depth_model": assets.depth_model if config.used_depth and not has_maps else None,
        "maps": "MAPS" if has_maps else None,
    }
    return shlex.join(["candle", "infer", "INPUTS", "-o", "results", *as_flags(flags)])
