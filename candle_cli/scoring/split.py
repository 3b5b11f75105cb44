"""The pairs that candidates are scored on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from candle_cli.data.layouts import VALIDATION_SHARE, find_data_set
from candle_cli.data.manifest import MANIFEST
from candle_cli.data.names import split_of
from candle_cli.data.origins import native_pairs, origin_of
from candle_cli.data.pairs import Pair
from candle_cli.errors import CandleError, counted
from candle_cli.runtime.progress import Progress
from candle_cli.storage.records import TrainingRecord

SplitName = Literal["val", "test", "all"]


@dataclass(frozen=True)
class Split:
    data: Path
    name: SplitName
    pairs: list[Pair]

    @property
    def is_native(self) -> bool:
        """False when only a prepared set's resized copies are left."""
        return not any(pair.is_copy for pair in self.pairs)

    @property
    def scenes(self) -> list[str]:
        return [pair.scene for pair in self.pairs]


def choose_split(
    data: Path, name: SplitName, trainings: Mapping[str, TrainingRecord], progress: Progress
) -> Split:
    """`val` is what training validates on. `trainings` holds each candidate's record."""
    root, part = data, None
    if (data.resolve().parent / MANIFEST).is_file():  # A split of a prepared set, as ready/val.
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
        training, pairs = data_set.for_training(_validation_share(list(trainings.values())))
        if not pairs:
            raise CandleError(f"{data} holds one scene, so none is held out; add --split all")
        progress.notice(
            f"{data} has no validation split, so the {counted(len(pairs), 'pair')} that training "
            f"holds out are scored; --split all scores all {len(training) + len(pairs)}"
        )
    else:
        raise CandleError(f"{data} has no {name} split, only {' and '.join(splits)}; see --split")
    return Split(data, name, native_pairs(pairs, progress))


def _validation_share(trainings: Sequence[TrainingRecord]) -> float:
    """The smallest: the scenes of a smaller share are among those of a larger one."""
    shares = (each.recipe.get("data", {}).get("validation_share") for each in trainings)
    return min(filter(None, shares), default=VALIDATION_SHARE)


def count_trained_on(split: Split, training: TrainingRecord) -> int:
    """How many of the pairs have a truth that the model has trained on, as far as it records."""
    seen = tuple(training.trained_on)
    return sum(origin_of(pair).startswith(seen) for pair in split.pairs) if seen else 0
