"""Guessing all the pairs of a data set, and the result type that `explicit` also returns."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from candle_cli.data.guess.evidence import show_different_views
from candle_cli.data.guess.names import Folders, ParsedName, is_distinguishing
from candle_cli.data.guess.partners import pair_maps, pair_with_gt
from candle_cli.data.guess.vocabulary import DISTINCT_INPUTS
from candle_cli.data.manifest import SYNTHETIC_SHEET
from candle_cli.errors import CandleError, name_some

MAX_DOUBTFUL_PAIRS = 50
"""An input whose name is longer than its ground truth's may have taken the wrong one. With more
such inputs than this, longer names are the data set's convention, and none is checked.
"""


class NoPairsError(CandleError):
    """The folder holds no input with a ground truth."""


@dataclass(frozen=True)
class Match:
    """An input and its ground truth. A scene or split of None is guessed later, from the names."""

    input: ParsedName
    gt: ParsedName
    depth: ParsedName | None = None
    normal: ParsedName | None = None
    scene: str | None = None
    split: str | None = None


@dataclass(frozen=True)
class FoundPairs:
    matches: list[Match]
    orphans: list[ParsedName] = field(default_factory=list)
    """Images that lack a partner."""
    notes: list[str] = field(default_factory=list)


def sample_names(names: Sequence[ParsedName], limit: int = 6) -> str:
    """A few paths for a message, taken two at a time from each folder."""
    seen: dict[object, int] = defaultdict(int)
    ranked = []
    for name in names:
        ranked.append((seen[name.path.parent] // 2, name.path.as_posix()))
        seen[name.path.parent] += 1
    return name_some((path for _, path in sorted(ranked, key=lambda item: item[0])), limit)


def guess_pairs(root: Path, names: Sequence[ParsedName]) -> FoundPairs:
    """Pair the files within each split and each folder that holds role folders."""
    groups: dict[tuple[str, Folders], dict[str | None, list[ParsedName]]]
    groups = defaultdict(lambda: defaultdict(list))
    for name in names:
        is_map = name.role in ("depth", "normal")
        if name.path.name != SYNTHETIC_SHEET and (is_map or name.path.suffix.lower() != ".npy"):
            groups[name.place.split or "train", name.place.outer][name.role].append(name)

    matches: list[Match] = []
    orphans: list[ParsedName] = []
    unused: list[ParsedName] = []
    for roles in groups.values():
        found = _without_false_partners(root, _match_group(roles))
        used = {id(name) for match in found for name in (match.input, match.gt)}
        matches += found
        orphans += (
            name
            for role in ("input", "truth", None)
            for name in roles[role]
            if id(name) not in used
        )
        unused += roles["result"] + roles["other"]
    if not matches:
        raise NoPairsError(
            f"no pairs in {root}, which holds {sample_names(names) or 'no images'}. Known are "
            "input/ and gt/ with matching names, and the field's usual layouts. For others, give "
            "candle prepare patterns such as --input-pattern 'p{scene}_1.jpg' --truth-pattern "
            "'p{scene}_n.jpg', or --pairs FILE.csv with the columns input and gt"
        )
    notes = (
        [f"left out as neither input nor ground truth: {sample_names(unused, 4)}"] if unused else []
    )
    if crossing := [match for match in matches if _crosses_folders(match)]:
        examples = (f"{match.input.path} with {match.gt.path}" for match in crossing)
        notes.append(f"paired across folders whose names differ: {name_some(examples, 2)}")
    return FoundPairs(matches, orphans, notes)


def _crosses_folders(match: Match) -> bool:
    """Whether each file lies in a folder that the other does not, like `raw/` and `edited/`."""
    ours = set(match.input.place.folders) - DISTINCT_INPUTS
    theirs = set(match.gt.place.folders) - DISTINCT_INPUTS
    return bool(ours - theirs and theirs - ours) and match.gt.key not in ours - theirs


def _match_group(roles: dict[str | None, list[ParsedName]]) -> list[Match]:
    """Pair the files of one group, which are given by role."""
    inputs, gts = _with_role(roles, "input"), _with_role(roles, "truth")
    maps = [
        [None if n is None else roles[role][n] for n in pair_maps(inputs, roles[role])]
        for role in ("depth", "normal")
    ]
    matches = [
        Match(name, gts[gt], depth, normal)
        for name, gt, depth, normal in zip(inputs, pair_with_gt(inputs, gts), *maps, strict=True)
        if gt is not None
    ]
    # Folders with different names are different scenes, unless all files pair one to one.
    if not len(matches) == len(inputs) == len(gts):
        matches = [match for match in matches if not _crosses_folders(match)]
    # Among many unpaired images, `tide_low` and `tide_high` match only by chance.
    is_chance = not any(match.input.is_certain or match.input.place.role for match in matches)
    return [] if is_chance and len(roles[None]) > 2 * len(matches) + 2 else matches


def _without_false_partners(root: Path, matches: list[Match]) -> list[Match]:
    """Drop `hall_2_10`, if it took `gt/hall_2` only because its own ground truth is missing.

    That is in doubt where at least half of the inputs have a ground truth of their own name.
    """
    doubtful = [match for match in matches if match.input.core != match.gt.core]
    if len(doubtful) > min(len(matches) / 2, MAX_DOUBTFUL_PAIRS):
        return matches
    false = {
        match.input.path
        for match in doubtful
        if show_different_views([root / match.input.path, root / match.gt.path])
    }
    return [match for match in matches if match.input.path not in false] if false else matches


def _with_role(roles: dict[str | None, list[ParsedName]], role: str) -> list[ParsedName]:
    """The files of a role. If some have a certain name, like `0_in`, only those count."""
    return [name for name in roles[role] if name.is_certain] or roles[role]


def unnamed_folders(matches: Sequence[Match]) -> list[str]:
    """The folders that hold pairs but are not named as a split."""
    folders = (
        match.input.path.parts[: len(place.outer)]
        for match in matches
        if not match.split and not (place := match.input.place).split
    )
    return [
        "/".join(parts) for parts in dict.fromkeys(folders) if any(map(is_distinguishing, parts))
    ]
