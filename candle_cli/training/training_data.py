"""From the splits of a run to its training and validation sources, with all checks of the files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from candle_cli.data.leakage import are_one_data_set, inputs_of, origins_of
from candle_cli.data.pairs import Pair, pairs_hash
from candle_cli.encoders.depth import cached_depth_maps
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.files import check_same_size
from candle_cli.imaging.tensors import CPU
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.records import Lineage, Provenance, RunRecord, TrainingRecord
from candle_cli.synthetic.lamps import LightMix
from candle_cli.training.recipe import Recipe
from candle_cli.training.relit import RelitSource
from candle_cli.training.sources import PairSource, Source
from candle_cli.training.splits import Split, as_read, captures_in, choose_splits

RETRIEVED_FRACTION = 0.8
"""The fraction of `finetune`'s samples from retrieved pairs. The others limit forgetting."""


@dataclass(frozen=True)
class TrainingData:
    training: Sequence[Source]
    validation: Mapping[str, Source]
    """The data sets that hold pairs out, by name. The first one chooses the best checkpoint."""
    names: tuple[str, ...]
    provenance: Provenance
    weights: Sequence[float] = ()
    fingerprint: str = ""
    """A hash of all the files, to detect changed data on resume."""
    splits: Sequence[Split] = ()

    @property
    def counts(self) -> list[int]:
        return [len(source) for source in self.training]


def gather(folders: Sequence[Path], recipe: Recipe) -> TrainingData:
    """The data of a new run from random weights, in one call."""
    return load_splits(choose_splits(folders, recipe, SILENT), recipe)


def load_splits(
    splits: Sequence[Split],
    recipe: Recipe,
    device: torch.device = CPU,
    progress: Progress = SILENT,
    *,
    dry_run: bool = False,
) -> TrainingData:
    """Check the files, and make a source of each part. A dry run estimates only one depth map."""
    settings, names = recipe.data, names_of([split.folder for split in splits])
    read = [as_read(split) for split in splits]
    parts, held_out = [split.training for split in read], [split.validation for split in read]
    hashed = [side for sides in zip(parts, held_out, strict=True) for side in sides]
    weights: Sequence[float] = settings.weights
    if any(split.retrieved for split in read):
        parts = _retrieved_and_rest(read)
        hashed = [*parts, *filter(None, held_out)]
        weights = weights or (RETRIEVED_FRACTION, 1 - RETRIEVED_FRACTION)[: len(parts)]
    check_weights(recipe, len(parts))
    if settings.validation_share and not any(held_out):
        raise CandleError(
            f"{name_some(split.folder for split in splits)} has only one scene, so none can be "
            "held out for validation; add a scene or a val/ split, or set data.validation_share=0"
        )

    training: Sequence[Source]
    validation: Sequence[Source]
    if settings.relight:
        training, validation = _relit_sources(read, recipe, settings.relight, progress)
    else:
        training, validation = (
            [pair_source(pairs, recipe, device, progress, dry_run=dry_run) for pairs in side]
            for side in (parts, held_out)
        )
    return TrainingData(
        training,
        {name: each for name, each, has in zip(names, validation, held_out, strict=True) if has},
        names,
        _lineage(splits, settings.extra),
        weights,
        " ".join(map(pairs_hash, hashed)),
        splits,
    )


def _retrieved_and_rest(splits: Sequence[Split]) -> list[Sequence[Pair]]:
    retrieved = [split.training[index] for split in splits for index in split.retrieved]
    chosen = set(retrieved)
    rest = [pair for split in splits for pair in split.training if pair not in chosen]
    return [retrieved, rest] if rest else [retrieved]


def _lineage(splits: Sequence[Split], is_extra: bool | None) -> Lineage:
    """One real data set is assumed to be the challenge's own. With several, the user must say."""
    if any(split.synthetic for split in splits):
        is_extra = True
    elif is_extra is None and len(splits) == 1:
        is_extra = False
    pairs = [pair for split in splits for pair in split.training]
    origins = origins_of(pairs)
    own = Lineage(
        extra_data=is_extra,
        used_test_inputs=any(split.retrieved for split in splits),
        allowed=tuple(check for split in splits for check in split.allowed),
        trained_on=tuple(origins),
        trained_inputs=tuple(inputs_of(pairs)),
        test_overlap=tuple(each for split in splits for each in origins & split.test_origins),
    )
    # In self-training, the ground truth is another model's results, and carries its history.
    folders = {(pair.native or pair).gt.parent for pair in pairs}
    return Lineage.of([own, *filter(None, map(RunRecord.read_in, folders))])


def with_starting_weights(
    data: TrainingData, start: TrainingRecord, recipe: Recipe, progress: Progress
) -> TrainingData:
    """If the starting weights were trained on another data set, one of the two is extra data."""
    is_assumed = recipe.data.extra is None and data.provenance.extra_data is False
    if start.extra_data or not is_assumed:
        return data
    if start.trained_on:
        trained = origins_of(pair for split in data.splits for pair in split.training)
        held_out = origins_of(pair for split in data.splits for pair in split.validation)
        versions = (trained, trained | held_out)
        is_same = any(are_one_data_set([start.trained_on, origins]) for origins in versions)
    else:  # The first release recorded only the names.
        is_same = set(start.data) <= set(data.names)
    if is_same:
        return data
    progress.notice(
        f"the starting checkpoint was trained on other data ({name_some(start.data)}), so "
        "packaging will ask whether you used extra data; to say so now, set data.extra"
    )
    return replace(data, provenance=data.provenance.model_copy(update={"extra_data": None}))


def names_of(folders: Sequence[Path]) -> tuple[str, ...]:
    """A unique name for each data set: its folder's name, numbered if that repeats."""
    names = [folder.resolve().name for folder in folders]
    return tuple(
        f"{name} ({number})" if names.count(name) > 1 else name
        for number, name in enumerate(names, 1)
    )


def check_weights(recipe: Recipe, set_count: int) -> None:
    lists = {f"stages.{stage.name}.weights": stage.weights for stage in recipe.stages}
    for key, weights in ({"data.weights": recipe.data.weights} | lists).items():
        if weights and len(weights) != set_count:
            raise CandleError(
                f"{key} has {counted(len(weights), 'number')} for {counted(set_count, 'data set')}"
            )


def _relit_sources(
    splits: Sequence[Split], recipe: Recipe, mix: LightMix, progress: Progress
) -> tuple[list[Source], list[Source]]:
    """The training source and the validation source of each data set."""
    settings, size = recipe.data, recipe.model.resize_to
    assert size, "the recipe refuses to relight at native size"
    progress.line(
        "all inputs are made by relighting; for pairs as they are, set data.relight=false"
    )
    captures = {
        gt: capture
        for split in splits
        for gt, capture in (split.captures or captures_in(split.folder)).items()
    }
    kept = [[captures[pair.gt] for pair in split.training] for split in splits]
    held_out = [[captures[pair.gt] for pair in split.validation] for split in splits]
    check_same_size([capture.files for side in (*kept, *held_out) for capture in side], progress)
    # Validation borrows its shadows from held-out pairs, and training from the others.
    kept_pairs, held_pairs = (
        [capture for side in sides for capture in side if capture.kind == "pairs"]
        for sides in (kept, held_out)
    )
    if mix.borrowed_shadow and not kept_pairs:
        raise CandleError("data.relight.borrowed_shadow needs a data set of pairs, such as SRD")
    colourful, count = settings.colourful, settings.relit_validation
    return (
        [RelitSource(side, size, mix, colourful=colourful, real_pairs=kept_pairs) for side in kept],
        [RelitSource(side, size, mix, count, real_pairs=held_pairs) for side in held_out],
    )


def pair_source(
    pairs: Sequence[Pair],
    recipe: Recipe,
    device: torch.device = CPU,
    progress: Progress = SILENT,
    *,
    dry_run: bool = False,
) -> PairSource:
    """Check the pairs, and estimate the depth maps that the network needs and they lack."""
    check_same_size([(pair.input, pair.gt) for pair in pairs], progress)
    model, geometry = recipe.model, recipe.model.geometry
    if geometry == "normals" and (lacking := [pair.name for pair in pairs if not pair.normal]):
        raise CandleError(
            f"no map in normal/ for {name_some(lacking)}; normal guidance needs one each"
        )
    if geometry == "depth":
        images = [pair.input for pair in pairs if not pair.depth][: 1 if dry_run else None]
        made = cached_depth_maps(images, model.depth.model, model.resize_to, device, progress)
        pairs = [replace(pair, depth=pair.depth or made.get(pair.input)) for pair in pairs]
    with_context = recipe.data.context == "whole"
    depth, jitter = model.used_depth, recipe.data.jitter
    return PairSource(
        pairs,
        model.resize_to,
        geometry,
        depth,
        with_context,
        jitter,
        model.normals_order,
        model.only_shrinks,
    )
