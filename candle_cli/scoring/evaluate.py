"""`candle evaluate`: every checkpoint with every choice of settings, on one split."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from candle_cli.data.checking import check_same_size
from candle_cli.data.pairs import Pair
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.images import Image, read_header
from candle_cli.inference.flags import as_flags
from candle_cli.inference.loading import Weights
from candle_cli.inference.settings import InferenceSettings
from candle_cli.metrics.protocols import NTIRE, Protocol
from candle_cli.runtime.code_files import CodeFiles
from candle_cli.runtime.devices import choose_device, device_name
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.scoring import recipes
from candle_cli.scoring.cache import Measurer, Restore, metric_keys
from candle_cli.scoring.ranking import Candidate, Ranking
from candle_cli.scoring.scorer import Scorer
from candle_cli.scoring.split import Split, SplitName, choose_split, count_trained_on
from candle_cli.storage.files import WriteError


@dataclass(frozen=True)
class EvaluationOptions:
    split: SplitName = "val"
    metrics: Sequence[str] | None = None
    protocol: Protocol = NTIRE
    device: str = "auto"
    metric_weights: Path | None = None
    encoder_weights: Path | None = None
    depth_model: str | None = None
    code: Sequence[str] = ()
    reuse: bool = True
    """Whether the scores of earlier runs are used."""

    def open(self, name: str, progress: Progress = SILENT) -> Weights:
        return Weights.open(name, self.encoder_weights, self.depth_model, self.code, progress)


def evaluate(
    names: Sequence[str],
    data: Path,
    variants: Sequence[InferenceSettings],
    options: EvaluationOptions,
    progress: Progress = SILENT,
) -> Ranking:
    """A checkpoint that cannot be opened is an error; one that cannot run is listed as failed."""
    device = choose_device(options.device)
    scorer = Scorer(options.protocol, options.metrics, options.metric_weights, options.device)
    trainings, described = {}, {}
    for name in dict.fromkeys(names):  # Each is opened again below, to hold one at a time.
        checkpoint = options.open(name, progress).checkpoint
        trainings[name], described[name] = (
            checkpoint.training,
            recipes.describe_training(checkpoint),
        )
    split = choose_split(data, options.split, trainings, progress)
    check_same_size([(pair.input, pair.gt) for pair in split.pairs], progress)
    scorer.check_sizes({pair.name: read_header(pair.gt).size for pair in split.pairs})
    scorer.load()
    keys = metric_keys(scorer, options.metrics or (), options.metric_weights)
    measurer = Measurer(split.pairs, scorer, keys, reuse=options.reuse, progress=progress)
    # This reads every file, so that a damaged one is not blamed on a model.
    inputs = measurer.measure("inputs", None, lambda: lambda _, image: (image, 0.0)).scores

    candidates, failed = [], {}
    for name in trainings:
        weights = options.open(name)
        maps = _maps(split, weights.geometry)
        code = CodeFiles.of(weights.code).hashes()
        identity = [weights.sha256, weights.sources, code, bool(maps), device_name(device)]
        trained_on = count_trained_on(split, trainings[name])
        for settings, label in zip(variants, _labels(variants), strict=True):
            title = f"{name} {label}".rstrip()
            load = partial(_load, weights, settings, device, maps, progress)
            try:
                measured = measurer.measure(title, [*identity, settings.document()], load)
            except WriteError:
                raise
            except CandleError as error:
                failed[title] = str(error)
                continue
            command = _infer_command(name, weights, settings, options, has_maps=bool(maps))
            candidates.append(Candidate(name, title, settings, command, measured, trained_on))
    if not candidates:
        raise CandleError(name_some((f"{title}: {why}" for title, why in failed.items()), 2))
    if reused := sum(candidate.measured.reused for candidate in candidates):
        total = len(candidates) * len(split.pairs)
        progress.notice(f"an earlier run had scored {reused} of the {total} results")
    ran = {candidate.weights: described[candidate.weights] for candidate in candidates}
    return Ranking(split, scorer, inputs, candidates, recipes.differences(ran), failed)


def _maps(split: Split, geometry: str) -> dict[Pair, Path]:
    """The data set's depth or normal maps, if the model takes them and every pair has one."""
    maps = {
        pair: {"depth": pair.depth, "normals": pair.normal}.get(geometry) for pair in split.pairs
    }
    if geometry == "normals" and (lacking := [pair.name for pair in maps if not maps[pair]]):
        raise CandleError(f"normal guidance needs a map in normal/ for {name_some(lacking)}")
    return {pair: path for pair, path in maps.items() if path} if all(maps.values()) else {}


def _labels(variants: Sequence[InferenceSettings]) -> list[str]:
    """Each variant's flags, of those that are not the same for all."""
    documents = [variant.model_dump() for variant in variants]
    varied = [key for key in documents[0] if len({each[key] for each in documents}) > 1]
    return [" ".join(as_flags({key: each[key] for key in varied})) for each in documents]


def _load(
    weights: Weights,
    settings: InferenceSettings,
    device: torch.device,
    maps: dict[Pair, Path],
    progress: Progress,
) -> Restore:
    pipeline = weights.pipeline(settings, device, has_maps=bool(maps))

    def restore(pair: Pair, image: Image) -> tuple[Image, float]:
        result, record = pipeline.run(image, np.uint8, maps.get(pair))
        for note in record.notes:
            progress.notice(f"{pair.input}: {note}")
        return result, record.seconds or 0.0

    return restore


def _infer_command(
    name: str,
    weights: Weights,
    settings: InferenceSettings,
    options: EvaluationOptions,
    *,
    has_maps: bool,
) -> str:
    config = weights.checkpoint.config
    flags: dict[str, Any] = {
        "weights": name,
        **settings.model_dump(exclude_defaults=True),
        "code": list(weights.code),
        "encoder_weights": options.encoder_weights if config.uses_encoder else None,
        "depth_model": options.depth_model if config.used_depth and not has_maps else None,
        "maps": "MAPS" if has_maps else None,
    }
    return shlex.join(["candle", "infer", "INPUTS", "-o", "results", *as_flags(flags)])
