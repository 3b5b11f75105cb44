"""From the user's folders to training and validation sources, with all checks of the data."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

from candle_cli.data.dataset import find_data_set
from candle_cli.data.guess.earlier_rules import by_earlier_rules
from candle_cli.data.leakage import are_one_data_set, note_seen, origins_of, overlap_note
from candle_cli.data.pairs import Pair, pairs_hash, split_by_scene, without_held_out
from candle_cli.encoders.depth import cached_depth_maps
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.files import check_same_size
from candle_cli.imaging.tensors import CPU
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.records import Provenance, TrainingRecord
from candle_cli.synthetic.captures import Capture, find_captures
from candle_cli.synthetic.lamps import LightMix
from candle_cli.training.recipe import Recipe
from candle_cli.training.relit import RelitSource
from candle_cli.training.sources import PairSource, Source

Split = tuple[list[Pair], list[Pair]]
"""A data set's training pairs and its held-out pairs."""


@dataclass(frozen=True)
class TrainingData:
    training: Sequence[Source]
    validation: Mapping[str, Source]
    """The validation sets by name. None is empty. The first one chooses the best checkpoint."""
    names: tuple[str, ...]
    provenance: Provenance
    weights: Sequence[float] = ()
    fingerprint: str = ""
    """A hash of all the files, to detect changed data on resume."""
    origins: frozenset[str] = frozenset()
    """Hashes of the training ground truths, which the checkpoints store. See `data.leakage`."""
    held_out: Sequence[Pair] = ()
    """The pairs of all validation sets."""

    @property
    def counts(self) -> list[int]:
        return [len(source) for source in self.training]


def gather(
    folders: Sequence[Path],
    recipe: Recipe,
    device: torch.device = CPU,
    progress: Progress = SILENT,
    *,
    dry_run: bool = False,
) -> TrainingData:
    """Find, split and check the data sets. A dry run estimates depth for one image only."""
    settings, names = recipe.data, names_of(folders)
    check_weights(recipe, len(folders))
    sources: Sequence[tuple[Source, Source | None]]
    if settings.relight:
        splits, sources = _relit_sources(folders, recipe, settings.relight, progress)
        synthetic = True
    else:
        splits, synthetic = split_pairs(folders, settings.validation_share, progress)
        sources = [
            (
                pair_source(pairs, recipe, device, progress, dry_run=dry_run),
                pair_source(held_out, recipe, device, progress, dry_run=dry_run) or None,
            )
            for pairs, held_out in splits
        ]
    validation = {name: held for name, (_, held) in zip(names, sources, strict=True) if held}
    if settings.validation_share and not validation:
        raise one_scene(folders)
    return TrainingData(
        [training for training, _ in sources],
        validation,
        names,
        data_provenance(len(folders), synthetic=synthetic, stated=settings.extra),
        settings.weights,
        " ".join(pairs_hash(side) for split in splits for side in split),
        origins_of(pair for pairs, _ in splits for pair in pairs),
        [pair for _, held_out in splits for pair in held_out],
    )


def as_saved(
    load: Callable[[Progress], TrainingData], fingerprint: str | None, progress: Progress
) -> TrainingData:
    """Load the data of a run that resumes. If an earlier release began it, it keeps its split."""

    def as_earlier() -> TrainingData | None:
        return by_earlier_rules(
            partial(load, SILENT), lambda data: fingerprint in (None, data.fingerprint)
        )

    try:
        data = load(progress)
    except CandleError:
        if earlier := as_earlier():
            return earlier
        raise
    return data if data.fingerprint == fingerprint else as_earlier() or data


def with_starting_weights(
    data: TrainingData, start: TrainingRecord, recipe: Recipe, progress: Progress
) -> TrainingData:
    """Check the data against what the starting weights were trained on."""
    note_seen(
        "the starting checkpoint", start.trained_on, data.held_out, progress, role="validation"
    )
    if start.trained_on:
        versions = (data.origins, data.origins | origins_of(data.held_out))
        is_same = any(are_one_data_set([start.trained_on, origins]) for origins in versions)
    else:  # The first release recorded only the names.
        is_same = set(start.data) <= set(data.names)
    is_assumed = recipe.data.extra is None and data.provenance.extra_data is False
    if is_same or start.extra_data or not is_assumed:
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


def one_scene(folders: Sequence[Path]) -> CandleError:
    return CandleError(
        f"{name_some(folders)} has only one scene, so none can be held out for validation; "
        "add a scene or a val/ split, or set data.validation_share=0"
    )


def data_provenance(set_count: int, *, synthetic: bool, stated: bool | None) -> Provenance:
    """One real data set is assumed to be the challenge's own. With several, the user must say."""
    if synthetic or stated is not None:
        return Provenance(extra_data=synthetic or stated)
    return Provenance(extra_data=False if set_count == 1 else None)


def split_pairs(
    folders: Sequence[Path], fraction: float, progress: Progress
) -> tuple[list[Split], bool]:
    """Each folder's split, and whether any folder is synthetic. `fraction` 0 holds nothing out."""
    data_sets = [find_data_set(folder, progress=progress) for folder in folders]
    splits = [
        each.for_training(fraction or 0.5, progress if fraction else SILENT) for each in data_sets
    ]
    used = [pair for split in splits for side in split for pair in side]
    for each in data_sets:
        if note := overlap_note(used, each.splits.get("test", ()), f"test pairs of {each.root}"):
            progress.notice(note)
    if not fraction:
        progress.notice("data.validation_share is 0: any validation split is trained on too")
        splits = [([*pairs, *held_out], []) for pairs, held_out in splits]
    elif len(folders) > 1:
        for folder, (pairs, _) in zip(folders, splits, strict=True):
            if any(pair.is_copy and not pair.origin for pair in pairs):
                progress.notice(
                    f"an earlier version prepared {folder}, so its scenes cannot be matched with "
                    "those that the other sets hold out; prepare it again"
                )
    return _without_leakage(folders, splits, progress), any(each.synthetic for each in data_sets)


def _without_leakage(
    folders: Sequence[Path], splits: Sequence[Split], progress: Progress
) -> list[Split]:
    """Remove from every training split the scenes that any data set holds out."""
    kept = without_held_out(splits, progress)
    if emptied := [folder for folder, pairs in zip(folders, kept, strict=True) if not pairs]:
        raise CandleError(
            f"every training scene of {emptied[0]} is held out for validation too, so nothing of "
            "it is left to train on; leave it out, or set data.validation_share=0"
        )
    return [(pairs, held_out) for pairs, (_, held_out) in zip(kept, splits, strict=True)]


def _relit_sources(
    folders: Sequence[Path], recipe: Recipe, mix: LightMix, progress: Progress
) -> tuple[list[Split], list[tuple[Source, Source | None]]]:
    settings, size = recipe.data, recipe.model.resize_to
    assert size, "the recipe refuses to relight at native size"
    progress.notice(
        "data.relight is on: inputs are made by relighting ground truths and white-lit images, for "
        "validation too. To train on pairs as they are, set data.relight=false"
    )
    captures: dict[Pair, Capture] = {}
    splits: list[Split] = []
    for folder in folders:
        found = find_captures(folder)
        check_same_size([capture.files for capture in found], progress)
        pairs = [
            Pair(c.files[0].name, c.scene, c.files[-1], c.files[0], origin=c.origin) for c in found
        ]
        captures |= zip(pairs, found, strict=True)
        fraction = settings.validation_share
        splits.append(split_by_scene(pairs, fraction, progress) if fraction else (pairs, []))
    splits = _without_leakage(folders, splits, progress)
    sides = [[[captures[pair] for pair in side] for side in split] for split in splits]
    # Validation borrows its shadows from held-out pairs, and training from the others.
    kept_pairs, held_pairs = (
        [capture for split in sides for capture in split[side] if capture.kind == "pairs"]
        for side in (0, 1)
    )
    if mix.borrowed_shadow and not kept_pairs:
        raise CandleError("data.relight.borrowed_shadow needs a data set of pairs, such as SRD")
    return splits, [
        (
            RelitSource(kept, size, mix, colourful=settings.colourful, real_pairs=kept_pairs),
            RelitSource(held_out, size, mix, settings.relit_validation, real_pairs=held_pairs)
            if held_out
            else None,
        )
        for kept, held_out in sides
    ]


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
    model, geometry = recipe.model, recipe.model.network.geometry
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
    return PairSource(pairs, model.resize_to, geometry, depth, with_context, jitter)
