"""Which pairs of a data set `candle evaluate` scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath

from candle_cli.data.dataset import VALIDATION_SHARE, find_data_set
from candle_cli.data.guess.names import split_of
from candle_cli.data.leakage import find_leakage
from candle_cli.data.manifest import MANIFEST
from candle_cli.data.pairs import Pair, native_pairs
from candle_cli.doubts import is_allowed
from candle_cli.errors import CandleError, counted
from candle_cli.imaging.files import ImageFile
from candle_cli.runtime.progress import Progress
from candle_cli.scoring.named_paths import NamedPath, short_names
from candle_cli.scoring.sources import ScoredImages
from candle_cli.storage.records import Lineage, TrainingRecord


def choose_images(
    data: Path, split: str, lineages: Mapping[NamedPath, Lineage], progress: Progress
) -> ScoredImages:
    """The pairs of a split that no candidate was trained on, at their native size."""
    pairs = native_pairs(_pairs_of(data, split, list(lineages.values()), progress), progress)
    leaks = {
        given: find_leakage(lineage.trained_on, pairs, lineage.test_overlap).leaked
        for given, lineage in lineages.items()
    }
    leaked, notes = frozenset[int]().union(*leaks.values()), []
    # If no pair would remain, all stay, and the comparison refuses them.
    if 0 < len(leaked) < len(pairs) and not is_allowed("trained-on"):
        labels = ", ".join(dict.fromkeys(given.label for given in leaks if leaks[given]))
        notes = [
            f"Every row leaves out the {len(leaked)} of the split's {len(pairs)} images that were "
            f"trained on by {labels}."
        ]
        pairs = [pair for index, pair in enumerate(pairs) if index not in leaked]
    scenes = [pair.scene for pair in pairs]
    size = "as resized copies" if any(pair.is_copy for pair in pairs) else "at native size"
    return ScoredImages(
        [pair.name for pair in pairs],
        [ImageFile(PurePath(pair.name), pair.gt, pair.gt.read_bytes) for pair in pairs],
        scenes,
        f"{counted(len(pairs), 'image')} of {counted(len(set(scenes)), 'scene')} from "
        f"{short_names([data])[0]}, {size}",
        pairs,
        notes,
    )


def _pairs_of(data: Path, name: str, lineages: Sequence[Lineage], progress: Progress) -> list[Pair]:
    """`val` means the pairs that training validates on."""
    root, part = data, None
    if (data.resolve().parent / MANIFEST).is_file():  # One split, such as ready/val.
        root, part = data.resolve().parent, data.resolve().name
    data_set = find_data_set(root, progress=progress)
    splits = data_set.splits
    if part in splits:
        return splits[str(part)]
    if name == "all" or (split_of(data.resolve().name) in ("val", "test") and len(splits) == 1):
        return [pair for each in splits.values() for pair in each]
    if splits.get(name):
        return splits[name]
    if name != "val" or not splits.get("train"):
        raise CandleError(f"{data} has no {name} split, only {' and '.join(splits)}; see --split")
    # Take the smallest share that any candidate held out. The others held out those scenes too.
    recipes = (each.recipe for each in lineages if isinstance(each, TrainingRecord))
    shares = (recipe.get("data", {}).get("validation_share") for recipe in recipes)
    training, pairs = data_set.for_training(min(filter(None, shares), default=VALIDATION_SHARE))
    if not pairs:
        raise CandleError(f"{data} holds one scene, so none is held out; add --split all")
    progress.line(
        f"{data} has no validation split, so the {counted(len(pairs), 'pair')} that training "
        f"holds out are scored; --split all scores all {len(training) + len(pairs)}"
    )
    return pairs
