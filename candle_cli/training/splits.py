"""Which pairs a run trains and validates on. A run decides this once, and stores it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from candle_cli.data.dataset import find_data_set, with_origins
from candle_cli.data.leakage import find_seen, origins_of, origins_tested_beside
from candle_cli.data.manifest import PairFiles
from candle_cli.data.pairs import Pair, native_pairs, split_by_scene, without_held_out
from candle_cli.doubts import is_allowed, refuse
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.reading import read_size
from candle_cli.imaging.sizes import Size
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.synthetic.captures import Capture, find_captures
from candle_cli.training.recipe import Recipe


@dataclass(frozen=True)
class Split:
    """The pairs of one data set."""

    folder: Path
    training: Sequence[Pair]
    validation: Sequence[Pair]
    synthetic: bool = False
    reads_originals: bool = False
    """Whether the run reads the full-size originals of prepared copies."""
    retrieved: Sequence[int] = ()
    """The indices of the training pairs that `finetune` has retrieved."""
    test_origins: frozenset[str] = frozenset()
    """The hashes of the ground truths in the data set's test split. Only a new run has them."""
    allowed: tuple[str, ...] = ()
    """The checks that `prepare` was told to override."""
    captures: Mapping[Path, Capture] = field(default_factory=dict)
    """If a new run relights its images: the source files of each pair, by its ground truth."""

    def document(self) -> dict[str, Any]:
        """The split as `state.pt` stores it. Paths start at the folder, so that it can move."""
        sides = {
            side: [
                [pair.name, pair.scene, PairFiles.of(pair, self.folder).model_dump()]
                for pair in getattr(self, side)
            ]
            for side in ("training", "validation")
        }
        flags = {"synthetic": self.synthetic, "reads_originals": self.reads_originals}
        return sides | flags | {"retrieved": list(self.retrieved)}

    @classmethod
    def from_document(cls, document: Mapping[str, Any], folder: Path) -> "Split":
        def pairs(rows: Sequence[Sequence[Any]]) -> list[Pair]:
            found = [Pair(name, scene, *PairFiles(**f).below(folder)) for name, scene, f in rows]
            paths = (path for pair in found for path in (pair.input, pair.gt))
            if gone := [path for path in paths if not path.is_file()]:
                raise CandleError(
                    f"cannot resume, because the data that the run began with is not in {folder}: "
                    f"there is no {gone[0]}"
                )
            return with_origins(found)

        sides = {side: pairs(document[side]) for side in ("training", "validation")}
        return cls(folder, **{**document, **sides})


def choose_splits(folders: Sequence[Path], recipe: Recipe, progress: Progress) -> list[Split]:
    """The splits of a new run. No set trains on what another one validates or tests on."""
    relights, size = bool(recipe.data.relight), recipe.model.resize_to
    splits = split_data_sets(folders, recipe.data.validation_share, progress, relights=relights)
    return [
        replace(split, reads_originals=not relights and _are_too_small(split.training, size))
        for split in _without_others_tests(splits, progress)
    ]


def split_data_sets(
    folders: Sequence[Path], fraction: float, progress: Progress = SILENT, *, relights: bool = False
) -> list[Split]:
    """Split each data set, and train on no scene that any of them holds out for validation.

    A data set without a validation split holds out `fraction` of its scenes. With 0, none is held
    out, and a validation split is trained on.
    """
    find = _split_captures if relights else _split_pairs
    splits = [find(folder, fraction, progress) for folder in folders]
    kept = without_held_out([(split.training, split.validation) for split in splits], progress)
    return [
        _with_training(split, pairs, "held out for validation")
        for split, pairs in zip(splits, kept, strict=True)
    ]


def _split_pairs(folder: Path, fraction: float, progress: Progress) -> Split:
    found = find_data_set(folder, progress)
    training, validation = found.for_training(fraction or 0.5, progress if fraction else SILENT)
    if not fraction:
        training, validation = [*training, *validation], []
    tested = origins_of(found.splits.get("test", ())) or origins_tested_beside(training)
    return Split(
        folder, training, validation, found.synthetic, test_origins=tested, allowed=found.allowed
    )


def _split_captures(folder: Path, fraction: float, progress: Progress) -> Split:
    captures = captures_in(folder)
    pairs = [Pair(gt.name, c.scene, c.files[-1], gt, origin=c.origin) for gt, c in captures.items()]
    training, validation = split_by_scene(pairs, fraction, progress) if fraction else (pairs, [])
    tested = origins_tested_beside(pairs)
    return Split(folder, training, validation, True, test_origins=tested, captures=captures)


def captures_in(folder: Path) -> dict[Path, Capture]:
    return {capture.files[0]: capture for capture in find_captures(folder)}


def _with_training(split: Split, pairs: Sequence[Pair], reason: str) -> Split:
    if not pairs:
        raise CandleError(
            f"every training scene of {split.folder} is {reason} too, so nothing of it is left to "
            "train on; leave it out"
        )
    return replace(split, training=pairs)


def _without_others_tests(splits: Sequence[Split], progress: Progress) -> list[Split]:
    """Leave out the scenes that another set tests on. A set's own overlap stays, as published."""
    tested, kept = frozenset().union(*(split.test_origins for split in splits)), []
    for split in splits:
        pairs = [*split.training, *split.validation]
        scenes = {pairs[n].scene for n in find_seen(tested - split.test_origins, pairs)}
        training, validation = (
            [pair for pair in side if pair.scene not in scenes]
            for side in (split.training, split.validation)
        )
        if left_out := [pair.name for pair in pairs if pair.scene in scenes]:
            progress.notice(
                f"left out {counted(len(left_out), 'pair')} of {split.folder}, whose scenes are in "
                f"the test split of another data set: {name_some(left_out, 3)}"
            )
        split = replace(split, validation=validation)
        kept.append(_with_training(split, training, "in the test split of another data set"))
    return kept


def _are_too_small(pairs: Sequence[Pair], working_size: Size | None) -> bool:
    """Whether these are prepared copies with less detail than the network will see at inference."""
    copy = next((pair for pair in pairs if pair.native), None)
    if copy is None or working_size is None:
        return copy is not None
    sides = zip(sorted(read_size(copy.input)), sorted(working_size), strict=True)
    return any(own < needed for own, needed in sides)


def without_seen_validation(
    splits: Sequence[Split], trained_on: Collection[str], progress: Progress
) -> list[Split]:
    """Leave out the validation pairs that the starting weights, or a teacher, have trained on."""
    first, kept = next((split for split in splits if split.validation), None), []
    for split in splits:
        seen = find_seen(trained_on, split.validation)
        unseen = [pair for n, pair in enumerate(split.validation) if n not in seen]
        problem = (
            f"the starting weights or a teacher have trained on {len(seen)} of the "
            f"{len(split.validation)} validation pairs of {split.folder}"
        )
        if seen and (is_allowed("trained-on") or (split is first and not unseen)):
            refuse(
                "trained-on",
                f"{problem}, so those cannot choose the best checkpoint. Validate on other scenes, "
                "or train without validation: --set data.validation_share=0",
            )
        elif seen:
            progress.notice(f"{problem}; validation leaves those out")
            split = replace(split, validation=unseen)
        kept.append(split)
    return kept


def as_read(split: Split) -> Split:
    """The split with the files that the run reads: the copies, or their originals."""
    if not split.reads_originals:
        return split
    training, validation = map(native_pairs, (split.training, split.validation))
    return replace(split, training=training, validation=validation)
