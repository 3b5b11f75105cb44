"""`candle evaluate`: score checkpoints and folders of results on one split, and rank them."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from candle_cli.checkpoints.assets import NO_ASSETS, Assets, bundled_models
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.checkpoints.summary import summarise
from candle_cli.data.leakage import note_seen, trained_on_by
from candle_cli.data.pairs import Pair
from candle_cli.data.results import match_versions
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.inference.pipeline import Pipeline
from candle_cli.inference.settings import InferenceSettings, as_flags
from candle_cli.metrics.protocols import NTIRE, Protocol
from candle_cli.runtime.devices import choose_device, device_name
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.user_code import user_code_errors
from candle_cli.scoring.cache import CachingScorer, RestorePair, TimedScores, metric_cache_keys
from candle_cli.scoring.comparison import Candidate, Ranking
from candle_cli.scoring.named_paths import NamedPath
from candle_cli.scoring.ranking_page import write_ranking_page
from candle_cli.scoring.ranking_report import heading
from candle_cli.scoring.recipe_differences import compare_recipes, recipe_as_trained
from candle_cli.scoring.results import ResultFolder, open_results
from candle_cli.scoring.scorer import Scorer, Scores
from candle_cli.scoring.split import ScoredSplit, SplitName, choose_split
from candle_cli.scoring.table import TableRow, write_table
from candle_cli.storage.files import WriteError
from candle_cli.storage.records import FolderRecord


@dataclass(frozen=True)
class EvaluationOptions:
    split: SplitName = "val"
    metrics: Sequence[str] | None = None
    protocol: Protocol = NTIRE
    masks: Path | None = None
    device: str = "auto"
    metric_weights: Path | None = None
    assets: Assets = NO_ASSETS
    reuse: bool = True
    """Whether to use the scores that earlier runs left in the cache."""
    table: Path | None = None
    report: Path | None = None


def rank_candidates(
    given: Sequence[NamedPath],
    data: Path,
    choices: Sequence[InferenceSettings],
    options: EvaluationOptions,
    progress: Progress = SILENT,
) -> Ranking:
    """Score and rank, and write the table and the report if asked.

    Each checkpoint is run with each of `choices`. A checkpoint or a folder that cannot be opened
    is an error. A checkpoint that cannot run is listed as failed.
    """
    device = choose_device(options.device)
    scorer = Scorer(
        options.protocol, options.metrics, options.metric_weights, options.device, options.masks
    )
    entries = list(dict.fromkeys(_with_best_checkpoint(each, progress) for each in given))
    trainings, recipes = {}, {}
    # Each checkpoint is opened again below, so that only one is in memory at a time.
    for entry in filter(_is_checkpoint, entries):
        checkpoint = open_checkpoint(entry.location, options.assets, progress)
        trainings[entry], recipes[entry] = checkpoint.training, recipe_as_trained(checkpoint)
    split = choose_split(data, options.split, list(trainings.values()), progress)
    scorer.check_headers(split.inputs, split.gts, progress)
    masks = scorer.find_masks(split.inputs, split.gts, progress)

    with ExitStack() as open_zips:  # The report reads images too, so zips stay open until the end.
        folders = {
            entry: _match_results(entry.path, split, scorer, open_zips, progress)
            for entry in entries
            if entry not in trainings
        }
        scorer.load()
        keys = metric_cache_keys(scorer, options.metrics or (), options.metric_weights)
        caching = CachingScorer(
            split.pairs, masks, scorer, keys, reuse=options.reuse, progress=progress
        )
        # Scoring the inputs first reads every file, so a damaged one is not blamed on a model.
        inputs = caching.score("inputs", None, lambda: lambda _, image: (image, 0.0)).scores
        runner = _CheckpointRunner(split, caching, device, options.assets, progress)
        candidates: list[Candidate] = []
        for entry in entries:
            if entry in folders:
                scores = scorer.score(folders[entry].images, split.gts, masks, progress)
                candidates.append(_folder_candidate(entry, folders[entry], scores, split))
            else:
                candidates += runner.run(entry, choices)
        if not candidates:
            raise CandleError(name_some((f"{who}: {why}" for who, why in runner.failed.items()), 2))
        if reused := sum(candidate.measured.reused for candidate in candidates):
            total = (len(candidates) - len(folders)) * len(split.pairs)
            progress.notice(f"reused the cached scores of {reused} of the {total} results")

        ran = {candidate.location for candidate in candidates}
        differences = compare_recipes(
            {e: recipes[e] for e in recipes if e.location in ran}, progress
        )
        ranking = Ranking(split, scorer, inputs, candidates, differences, runner.failed)
        for row in ranking.rows:
            row.variant.warn_of_copies(progress)
        if options.table:
            _write_table(options.table, ranking, options.assets, progress)
        if options.report:
            write_ranking_page(options.report, ranking, progress)
    return ranking


def _is_checkpoint(entry: NamedPath) -> bool:
    is_results = entry.path.is_dir() or entry.path.suffix.lower() == ".zip"
    return entry.location in bundled_models() or not is_results


def _with_best_checkpoint(entry: NamedPath, progress: Progress) -> NamedPath:
    """The folder of a training run stands for its `best.safetensors`."""
    if _is_checkpoint(entry):
        return entry
    best, record = entry.path / "best.safetensors", FolderRecord.read_in(entry.path)
    if not best.is_file():
        if (record and record.command in ("train", "finetune")) or any(
            entry.path.glob("*.safetensors")
        ):
            raise CandleError(f"{entry.path} has no {best.name}; name one of its checkpoints")
        return entry
    if record and not record.finished:
        progress.notice(f"the run in {entry.path} is unfinished, so {best.name} is its best so far")
    return replace(entry, location=str(best))


def _match_results(
    location: Path, split: ScoredSplit, scorer: Scorer, open_zips: ExitStack, progress: Progress
) -> ResultFolder:
    """The folder, with its images narrowed to the result of each pair."""
    folder = open_results(location, open_zips, progress)
    try:
        images = match_versions(
            split.inputs, folder.images, location, partial=True, progress=progress
        )
    except CandleError as error:
        raise CandleError(f"{error}; to score other pairs of {split.data}, see --split") from error
    if len(images) < len(folder.images):
        progress.notice(
            f"scored {len(images)} of the {len(folder.images)} images in {location}; the others "
            "are not in this split"
        )
    folder.check_inputs(images, split.inputs, progress)
    scorer.check_headers(images, split.gts, progress)
    return replace(folder, images=images)


def _folder_candidate(
    entry: NamedPath, folder: ResultFolder, scores: Scores, split: ScoredSplit
) -> Candidate:
    seen = trained_on_by(folder.runs)
    return Candidate(
        entry.name,
        entry.location,
        TimedScores(scores, seconds_per_image=None, reused=0),
        trained_on=note_seen(entry.name, seen, split.pairs) if seen else None,
        images=folder.images,
        weights=folder.find_weights(),
    )


@dataclass
class _CheckpointRunner:
    split: ScoredSplit
    caching: CachingScorer
    device: torch.device
    assets: Assets
    progress: Progress
    failed: dict[str, str] = field(default_factory=dict)

    def run(self, entry: NamedPath, choices: Sequence[InferenceSettings]) -> Iterator[Candidate]:
        """Score one checkpoint with each choice of settings. Errors go to `failed`."""
        checkpoint = open_checkpoint(entry.location, self.assets)
        maps = _maps(self.split, checkpoint.geometry)
        identity = [checkpoint.sha256, checkpoint.sources, bool(maps), device_name(self.device)]
        trained_on = note_seen(entry.name, checkpoint.training.trained_on, self.split.pairs)
        for settings, flags in zip(choices, _varying_flags(choices), strict=True):
            title = f"{entry.location} {flags}".rstrip()
            load = partial(_load_model, checkpoint, settings, self.device, maps, self.progress)
            try:
                measured = self.caching.score(title, [*identity, settings.document()], load)
            except WriteError:
                raise
            except CandleError as error:
                self.failed[title] = str(error)
                continue
            command = _infer_command(
                entry.location, checkpoint, settings, self.assets, has_maps=bool(maps)
            )
            yield Candidate(
                entry.name,
                entry.location,
                measured,
                flags,
                settings,
                command,
                trained_on,
                weights=entry.location,
            )


def _write_table(path: Path, ranking: Ranking, assets: Assets, progress: Progress) -> None:
    @cache
    def cost(location: str) -> tuple[float | None, float | None]:
        """Parameters and GMACs as `candle info` counts them, with the refiner."""
        try:
            checkpoint = open_checkpoint(location, assets)
            with user_code_errors("the network failed"):
                summary = summarise(checkpoint.config, checkpoint.weights)
        except CandleError as error:
            progress.notice(f"the table has no parameters or GMACs for {location}: {error}")
            return None, None
        parts = [summary, *filter(None, [summary["refiner"]])]
        return sum(part["parameters"] for part in parts), sum(part["gmacs"] for part in parts)

    rows = [TableRow("Input", [ranking.inputs.mean], is_ranked=False)]
    for row in ranking.rows_as_given:
        weights = row.candidates[0].weights
        parameters, gmacs = cost(weights) if weights else (None, None)
        seeds = [seed.mean for seed in row.variant.seeds]
        rows.append(TableRow(row.variant.name, seeds, parameters, gmacs))
    note = f"{heading(ranking)}."
    if any(len(row.seeds) > 1 for row in rows):
        note += " Scores are the mean ± the standard deviation over seeds."
    if any(row.gmacs is not None for row in rows):
        note += " GMACs are for one pass over 128×128 pixels. No cost includes a frozen encoder."
    write_table(path, rows, ranking.scorer.computed, note)


def _maps(split: ScoredSplit, geometry: str) -> dict[Pair, Path]:
    """The data set's depth or normal maps, if the model takes them and every pair has one."""
    maps = {
        pair: {"depth": pair.depth, "normals": pair.normal}.get(geometry) for pair in split.pairs
    }
    if geometry == "normals" and (lacking := [pair.name for pair in maps if not maps[pair]]):
        raise CandleError(f"normal guidance needs a map in normal/ for {name_some(lacking)}")
    return {pair: path for pair, path in maps.items() if path} if all(maps.values()) else {}


def _varying_flags(choices: Sequence[InferenceSettings]) -> list[str]:
    """For each choice of settings, the flags in which the choices differ."""
    documents = [settings.model_dump() for settings in choices]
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
