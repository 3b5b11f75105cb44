"""Which pairs of a data set `candle evaluate` scores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Literal

from candle_cli.data.dataset import VALIDATION_SHARE, find_data_set
from candle_cli.data.guess.names import split_of
from candle_cli.data.manifest import MANIFEST
from candle_cli.data.pairs import Pair, native_pairs
from candle_cli.errors import CandleError, counted
from candle_cli.imaging.files import ImageFile
from candle_cli.runtime.progress import Progress
from candle_cli.storage.records import TrainingRecord

SplitName = Literal["val", "test", "all"]


@dataclass(frozen=True)
class ScoredSplit:
    """The pairs that all candidates are scored on."""

    data: Path
    pairs: list[Pair]

    @property
    def is_native(self) -> bool:
        """False if the original images of a prepared data set are gone, and copies are scored."""
        return not any(pair.is_copy for pair in self.pairs)

    @property
    def scenes(self) -> list[str]:
        return [pair.scene for pair in self.pairs]

    @cached_property
    def inputs(self) -> list[ImageFile]:
        return [ImageFile(PurePath(p.name), p.input, p.input.read_bytes) for p in self.pairs]

    @cached_property
    def gts(self) -> list[ImageFile]:
        return [ImageFile(PurePath(p.name), p.gt, p.gt.read_bytes) for p in self.pairs]


def choose_split(
    data: Path, name: SplitName, trainings: Sequence[TrainingRecord], progress: Progress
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
        training, pairs = data_set.for_training(_validation_fraction(trainings))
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
