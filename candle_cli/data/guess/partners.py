"""Finding each image's partner by name. The package's docstring explains the rule."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product, takewhile
from pathlib import PurePath

from candle_cli.data.guess import vocabulary
from candle_cli.data.guess.names import (
    Folders,
    ParsedName,
    core_of,
    fold_case,
    key_of,
    parse_names,
    scene_of,
)
from candle_cli.errors import CandleError, name_some

Partners = list[int | None]
"""For each image, the index of its partner among the candidates, or None."""

_LAST_WORD = re.compile(r"(?<=.)(_[^_]*|-[^\W\d_][^-_]*)$")
_NO_SCENE = {*vocabulary.SPLITS, *vocabulary.DISTINCT_INPUTS}


def shorter_names(name: ParsedName) -> Iterator[str]:
    """`10_14_mynet` gives `10_14`, then `10`."""
    stem = name.stem
    while (shorter := _LAST_WORD.sub("", stem)) != stem:
        yield (stem := shorter)
    yield scene_of(name.stem)


def pair_with_gt(names: Sequence[ParsedName], gts: Sequence[ParsedName]) -> Partners:
    """Find each image's ground truth. Several images may have the same one."""
    by_name = _PartnerSearch(names, gts).partners(shortening=True)
    by_folder = _named_after_folders(names, gts)
    folders_pair_all = None not in by_folder and len(set(by_folder)) == len(gts)
    if folders_pair_all and set(by_name) != set(by_folder):
        return by_folder
    return _better_reading(names, gts, by_name, by_folder)


def _better_reading(
    names: Sequence[ParsedName], gts: Sequence[ParsedName], by_name: Partners, by_folder: Partners
) -> Partners:
    """`1/2.png` may show scene 1, or scene 2 in light 1. Take the reading that pairs more."""
    used_by_name, used_by_folder = (set(each) - {None} for each in (by_name, by_folder))
    rows = zip(names, by_name, by_folder, strict=True)
    conflict = next((row for row in rows if None not in row[1:] and row[1] != row[2]), None)
    if conflict is None or len(used_by_name) > max(2 * len(used_by_folder), len(gts) / 2):
        return by_name
    if len(used_by_folder) > len(used_by_name):
        return by_folder
    name, *either = conflict
    both = " or ".join(str(gts[index or 0].path) for index in either)
    raise CandleError(
        f"{name.path} could belong to {both}, by its name or by its folder's; put each scene's "
        "ground truth in a folder named like that of its inputs"
    )


def _named_after_folders(names: Sequence[ParsedName], gts: Sequence[ParsedName]) -> Partners:
    """Pair `hall/*.png` with `hall.png`, if there are several ground truths with distinct names."""
    homes = {(*gt.place.folders, gt.key): index for index, gt in enumerate(gts)}
    if len(homes) < max(2, len(gts)):
        return [None] * len(names)
    return [homes.get(name.place.folders) for name in names]


def pair_maps(names: Sequence[ParsedName], maps: Sequence[ParsedName]) -> Partners:
    """Pair one to one, as for depth maps. Names are not shortened."""
    if not maps:
        return [None] * len(names)
    return _one_to_one(_PartnerSearch(names, maps).partners(shortening=False))


def pair_names(names: Sequence[PurePath], candidates: Sequence[PurePath]) -> Partners:
    """`pair_maps`, for relative paths."""
    return pair_maps(parse_names(names), parse_names(candidates))


def pair_versions(names: Sequence[ParsedName], others: Sequence[ParsedName]) -> Partners:
    """Pair two versions of the same images one to one. Either may have a suffix like `_MyNet`."""
    best: Partners = [None] * len(names)
    for partners in _ways_to_pair_versions(names, others):
        if partners.count(None) < best.count(None):
            best = partners
        if None not in best:
            break
    return best


def _ways_to_pair_versions(
    names: Sequence[ParsedName], others: Sequence[ParsedName]
) -> Iterator[Partners]:
    yield pair_maps(names, others)
    yield _one_to_one(pair_with_gt(names, others))
    backwards = {n: other for other, n in enumerate(_one_to_one(pair_with_gt(others, names)))}
    yield [backwards.get(index) for index in range(len(names))]
    for ours, theirs in product(_without_shared_suffix(names), _without_shared_suffix(others)):
        yield pair_maps(ours, theirs)


def _without_shared_suffix(names: Sequence[ParsedName]) -> list[list[ParsedName]]:
    """The names without their last word, their last two words, and so on, while all have them."""
    words = [name.stem.split("_") for name in names]
    last_words = zip(*(own[:0:-1] for own in words), strict=False)
    tag = [same[0] for same in takewhile(lambda column: len(set(column)) == 1, last_words)]
    versions = []
    for count, word in enumerate(tag, 1):
        if word.isdigit() and len(word) < 3:  # This numbers a shot, not a training step.
            break
        stems = ["_".join(own[:-count]) for own in words]
        paths = [
            name.path.with_name(f"{stem}.png") for name, stem in zip(names, stems, strict=True)
        ]
        versions.append(parse_names(paths))
    return versions


def _one_to_one(partners: Partners) -> Partners:
    """Drop every partner that more than one image has."""
    counts = Counter(partners)
    return [partner if counts[partner] == 1 else None for partner in partners]


def _word_count(key: str) -> int:
    return len(re.split("[-_]", key))


def _core_reader(side: Sequence[ParsedName]) -> Callable[[str], str]:
    """Choose a `core_of`. A prefix like `low` is a role word only if most names have one."""
    count = sum(name.core != core_of(name.stem, prefixes=False) for name in side)
    return partial(core_of, prefixes=2 * count > len(side))


def _is_folders_gt(candidate: ParsedName, name: ParsedName) -> bool:
    """Whether `candidate` is the `gt.png` in the image's own scene folder."""
    is_called_truth = re.fullmatch(vocabulary.LIKELY_WORDS["truth"], candidate.key)
    return bool(is_called_truth and name.place.folders == candidate.place.folders != ())


class _PartnerSearch:
    """Indexes the candidates by folders and name, and looks up each image's partner."""

    def __init__(self, names: Sequence[ParsedName], candidates: Sequence[ParsedName]) -> None:
        self.names, self.candidates = names, candidates
        ours, theirs = ({name.place.folders for name in side} for side in (names, candidates))
        self.common = set().union(*ours) & set().union(*theirs)
        """The folder names that both sides have. Partners must agree on all of them."""
        self.shared = {
            folders: tuple(folder for folder in folders if folder in self.common)
            for folders in ours | theirs
        }
        self.own_folders = self._unwrapped(ours)
        self.their_folders = self._unwrapped(theirs)
        self.folders_with_images = set(self.own_folders.values())
        self.folders_with_candidates = {self.shared[folders] for folders in theirs}
        keys, own_keys = sorted(each.key for each in candidates), {name.key for name in names}
        self.has_unique_names = keys == sorted(own_keys) and len(keys) == len(names)
        """Whether each name occurs once on each side, so that folders do not matter."""
        self.by_key: dict[tuple[Folders, str], list[int]] = defaultdict(list)
        self.by_core: dict[tuple[Folders, str], list[int]] = defaultdict(list)
        self.core_of, their_core = _core_reader(names), _core_reader(candidates)
        self.per_folder = Counter(candidate.place.folders for candidate in candidates)
        for index, candidate in enumerate(candidates):
            shared = self.shared[candidate.place.folders]
            self.by_key[shared, candidate.key].append(index)
            self.by_core[shared, their_core(candidate.stem)].append(index)
        self.known_names = {key for _, key in (*self.by_key, *self.by_core)}

    def _unwrapped(self, side: set[Folders]) -> dict[Folders, Folders]:
        """Remove the folders that enclose a whole side, such as a zip's top folder."""
        counts = Counter(folder for folders in side for folder in set(folders))
        wrappers = {folder for folder, count in counts.items() if count == len(side)} - self.common
        return {folders: tuple(f for f in folders if f not in wrappers) for folders in side}

    def partners(self, *, shortening: bool) -> Partners:
        """Pair equal keys first, then try the looser rules for the images that remain."""
        partners = [self._find(name, self.by_key, name.key) for name in self.names]
        taken = set(partners)
        lengths = {_word_count(candidate.key) for candidate in self.candidates}
        for index, name in enumerate(self.names):
            if partners[index] is None:
                found = next((n for n in self._near(name, shortening) if n is not None), None)
                # If `gt/2_2` exists, then `gt/1_2` is just missing: `1_2` must not take `gt/1`.
                if found not in taken or _word_count(name.key) not in lengths:
                    partners[index] = found
        return partners

    def _near(self, name: ParsedName, shortening: bool) -> Iterator[int | None]:
        """Yield the result of each looser rule, best rule first."""
        yield self._find(name, self.by_core, self.core_of(name.stem))
        if not shortening:
            return
        for stem in shorter_names(name):
            yield self._find(name, self.by_key, key_of(stem))
            if core := self.core_of(stem):
                yield self._find(name, self.by_core, core)
        for folder in name.place.folders[-1:]:
            found = self._find(name, self.by_core, folder)
            # `10/10.png` is probably the tenth shot, not the ground truth of folder `10`.
            if found is not None and (
                folder not in (home := self.candidates[found].place.folders)
                or (self.per_folder[home] == 1 and not folder.isdigit())
            ):
                yield found
        found = self._find(name, self.by_core, "")
        if found is not None and _is_folders_gt(self.candidates[found], name):
            yield found

    def _find(
        self, name: ParsedName, index: dict[tuple[Folders, str], list[int]], key: str
    ) -> int | None:
        """Look up `key` in the image's own folder and, where that is safe, in those above it."""
        if key not in self.known_names:
            return None
        shared = self.shared[name.place.folders]
        is_folders_name = key in name.place.folders
        may_go_up = is_folders_name or shared not in self.folders_with_candidates
        for depth in range(len(shared), -1 if may_go_up else len(shared) - 1, -1):
            found = index.get((shared[:depth], key), [])
            found = [n for n in found if self._agree(name, self.candidates[n], is_folders_name)]
            if found:
                return self._closest(name, found)
        return None

    def _agree(self, name: ParsedName, candidate: ParsedName, is_folders_name: bool) -> bool:
        """Whether two files can show the same scene, given the folders in which they differ."""
        ours = self.own_folders[name.place.folders]
        theirs = self.their_folders[candidate.place.folders]
        if ours == theirs:
            return True
        if all(vocabulary.SPLITS.keys() & set(folders) - self.common for folders in (ours, theirs)):
            return False
        has_scenes = bool(self.common - _NO_SCENE)
        extra = (set(f) - self.common - vocabulary.DISTINCT_INPUTS for f in (ours, theirs))
        if all(extra):
            is_named_after = candidate.key in name.place.folders and set(theirs) <= _NO_SCENE
            return not has_scenes and (self.has_unique_names or is_named_after)
        return is_folders_name or not (has_scenes and theirs in self.folders_with_images)

    def _closest(self, name: ParsedName, found: list[int]) -> int:
        """Of several candidates, the one whose path is most like the image's. A tie is an error."""
        if len(found) == 1:
            return found[0]
        is_one_folder = len({self.candidates[n].place.folders for n in found}) == 1

        def likeness(index: int) -> tuple[bool, int, bool]:
            other = self.candidates[index]
            return (
                self.their_folders[other.place.folders] == self.own_folders[name.place.folders],
                len(
                    {*map(fold_case, name.path.parts[:-1])}
                    & {*map(fold_case, other.path.parts[:-1])}
                ),
                is_one_folder and other.stem == name.stem,
            )

        most = max(map(likeness, found))
        best = [index for index in found if likeness(index) == most]
        if len(best) > 1:
            raise CandleError(
                f"{name.path} could belong to any of "
                f"{name_some(self.candidates[index].path for index in best)}; keep one of them"
            )
        return best[0]


def mixed_roles(names: Sequence[ParsedName]) -> set[str | None]:
    """The roles that a folder mixes, as in `0_in`, `0_out` and `0_gt`.

    The set is empty unless most images have a version with another role, or certain names show both
    inputs and ground truth.
    """
    roles_of: dict[str, set[str | None]] = defaultdict(set)
    for name in names:
        roles_of[name.core].add(name.role)
    roles: Counter[str | None] = Counter()
    count = 0
    for name in names:
        cores = (name.core, *map(core_of, shorter_names(name)))
        if others := set().union(*(roles_of.get(core, ()) for core in cores)) - {name.role}:
            roles.update({name.role, *others})
            # A partner with a shorter name does not find this image in turn, so count it here.
            count += 1 if len(roles_of[name.core]) > 1 else 2
    if {name.role for name in names if name.is_certain} >= {"input", "truth"}:
        return {*roles, "input", "truth"}
    return set(roles) if 2 * count > len(names) else set()
