"""From folders to sources, with every check that can be made before step 1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from candle_cli.data.checking import check_same_size
from candle_cli.data.layouts import find_data_set
from candle_cli.data.pairs import Pair, split_by_scene
from candle_cli.encoders.depth_cache import cached_depth_maps
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.tensors import CPU
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.records import Provenance
from candle_cli.synthetic.captures import find_captures
from candle_cli.training.recipe import Recipe
from candle_cli.training.relit import RelitSource
from candle_cli.training.sources import PairSource, Source


@dataclass(frozen=True)
class TrainingData:
    training: Sequence[Source]
    validation: Sequence[Source]
    names: tuple[str, ...]
    provenance: Provenance
    weights: Sequence[float] = ()

    @property
    def counts(self) -> list[int]:
        return [len(source) for source in self.training]


def gather(
    folders: Sequence[Path], recipe: Recipe, device: torch.device = CPU, progress: Progress = SILENT
) -> TrainingData:
    settings, size = recipe.data, recipe.model.working_size
    if settings.weights and len(settings.weights) != len(folders):
        raise CandleError(
            f"data.weights has {counted(len(settings.weights), 'number')} "
            f"for {counted(len(folders), 'data set')}"
        )
    training: list[Source] = []
    validation: list[Source] = []
    synthetic = settings.relight is not None
    if settings.relight:
        for folder in folders:
            captures = find_captures(folder)
            check_same_size([capture.files for capture in captures], progress)
            kept, held_out = split_by_scene(captures, settings.validation_share)
            training.append(RelitSource(kept, size, settings.relight, colourful=settings.colourful))
            if held_out:
                validation.append(
                    RelitSource(held_out, size, settings.relight, settings.relit_validation)
                )
    else:
        splits, synthetic = split_pairs(folders, settings.validation_share, progress)
        for pairs, held_out_pairs in splits:
            training.append(pair_source(pairs, recipe.model, device, progress))
            validation.append(pair_source(held_out_pairs, recipe.model, device, progress))
    if not any(map(len, validation)):
        raise CandleError(
            f"{name_some(folders)} holds one scene, so none can be held out for validation; "
            "add a scene, or a val/ split"
        )
    provenance = data_provenance(len(folders), synthetic=synthetic, stated=settings.extra)
    names = tuple(folder.resolve().name for folder in folders)
    return TrainingData(training, validation, names, provenance, settings.weights)


def data_provenance(set_count: int, *, synthetic: bool, stated: bool | None) -> Provenance:
    """One real data set is taken for the challenge's own. Of several, only the user can say."""
    if synthetic or stated is not None:
        return Provenance(extra_data=synthetic or stated)
    return Provenance(extra_data=False if set_count == 1 else None)


def split_pairs(
    folders: Sequence[Path], share: float, progress: Progress
) -> tuple[list[tuple[list[Pair], list[Pair]]], bool]:
    """Each folder's training and validation pairs, and whether any folder is synthetic."""
    data_sets = [find_data_set(folder) for folder in folders]
    for data_set in data_sets:
        if data_set.orphans:
            progress.notice(
                f"leaving out {counted(len(data_set.orphans), 'image')} with no partner: "
                + name_some(data_set.orphans, 3)
            )
    splits = [data_set.for_training(share) for data_set in data_sets]
    return splits, any(data_set.synthetic for data_set in data_sets)


def pair_source(
    pairs: Sequence[Pair],
    model: ModelConfig,
    device: torch.device = CPU,
    progress: Progress = SILENT,
) -> PairSource:
    check_same_size([(pair.input, pair.truth) for pair in pairs], progress)
    geometry = model.network.geometry
    if geometry == "normals" and (lacking := [pair.name for pair in pairs if not pair.normal]):
        raise CandleError(
            f"no map in normal/ for {name_some(lacking)}; normal guidance needs one each"
        )
    if geometry == "depth":
        images = [pair.input for pair in pairs if not pair.depth]
        made = cached_depth_maps(images, model.depth.model, model.working_size, device, progress)
        pairs = [replace(pair, depth=pair.depth or made[pair.input]) for pair in pairs]
    return PairSource(pairs, model.working_size, geometry, model.used_depth)
