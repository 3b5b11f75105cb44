"""Pairs by the user's name patterns, such as `p{scene}_1.jpg` and `p{scene}_n.jpg`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from candle_cli.data.finding import Found, Match, NoPairsError, sample_names
from candle_cli.data.names import Name, plain
from candle_cli.errors import CandleError, name_some

MOST_WILDCARDS = 4


class _Reading(NamedTuple):
    name: Name
    scene: str
    stars: tuple[str, ...]
    """What each `*` stands for, but for one in the extension."""


class _Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        path = plain(text.strip()).replace("\\", "/").removeprefix("./")
        self.parts = re.split(r"(\{scene\}|\.\*$|\*\*/|\*+)", path)
        if stray := re.search(r"\{[^}]*\}?|\}", "".join(self.parts[::2])):
            raise CandleError(
                f"the pattern {text} holds {stray[0]}; only {{scene}} and * are known"
            )
        if not 0 < sum(part != ".*" for part in self.parts[1::2]) <= MOST_WILDCARDS:
            raise CandleError(
                f"the pattern {text} needs {{scene}} or *, and at most {MOST_WILDCARDS} of them. "
                "Quote it, so that the shell leaves it alone"
            )
        self.has_scene = "{scene}" in self.parts
        self.literal_length = len("".join(self.parts[::2]))
        self._expressions = [self._compile(scene) for scene in ("[^/]+", "[^/]+?")]

    def _compile(self, scene: str) -> re.Pattern[str]:
        wildcards = {"{scene}": f"(?P<scene>{scene})", ".*": r"\.[^./]+", "**/": "((?:[^/]+/)*)"}
        expression = ""
        for index, part in enumerate(self.parts):
            expression += wildcards.get(part, "([^/]*)") if index % 2 else re.escape(part)
            if part == "{scene}":
                wildcards[part] = "(?P=scene)"
        return re.compile(expression)

    def read(self, name: Name) -> list[_Reading]:
        """With the longest scene, then the shortest: `{scene}_*` can read `a_b_1` in two ways."""
        readings = []
        for expression in self._expressions:
            if match := expression.fullmatch(plain(name.path.as_posix())):
                place = expression.groupindex.get("scene")
                stars = tuple(text for n, text in enumerate(match.groups(), 1) if n != place)
                readings.append(_Reading(name, match[place] if place else "", stars))
        return readings


@dataclass(frozen=True)
class Patterns:
    """Paths below the data set, in any letter case. Partners agree on `{scene}` and on each `*`
    of the truth's pattern; a `*` that only the input's has tells a scene's inputs apart.
    """

    input: str
    gt: str

    def __call__(self, root: Path, names: Sequence[Name]) -> Found:
        lit, clean = _Pattern(self.input), _Pattern(self.gt)
        if lit.has_scene != clean.has_scene:
            raise CandleError("{scene} must stand in both patterns, or in neither")
        if lit.parts == clean.parts:
            raise CandleError(f"inputs and truths cannot both be {self.input}")
        names = [name for name in names if name.path.suffix.lower() != ".npy"]
        inputs: list[list[_Reading]] = []
        gts: list[_Reading] = []
        for name in names:
            as_input, as_truth = lit.read(name), clean.read(name)
            # A file that fits both belongs to the more specific pattern.
            if as_truth and not (as_input and lit.literal_length > clean.literal_length):
                gts.append(as_truth[0])
            elif as_input:
                inputs.append(as_input)
        for pattern, found in ((lit, inputs), (clean, gts)):
            if not found:
                raise NoPairsError(
                    f"no image in {root} fits the pattern {pattern.text}, which is a path below "
                    f"that folder. It holds {sample_names(names) or 'no images'}"
                )
        matches = _match(inputs, gts)
        if not matches:
            raise NoPairsError(
                f"no pairs in {root}: {inputs[0][0].name.path} and {gts[0].name.path} fit the "
                "patterns, but no input and truth agree on {scene} and *"
            )
        used = {name.path for match in matches for name in (match.input, match.gt)}
        return Found(matches, [name for name in names if name.path not in used])


def _match(inputs: Sequence[Sequence[_Reading]], gts: Sequence[_Reading]) -> list[Match]:
    by_scene: dict[str, list[_Reading]] = defaultdict(list)
    by_stars: dict[tuple[str, tuple[str, ...]], list[_Reading]] = defaultdict(list)
    for gt in gts:
        by_scene[gt.scene].append(gt)
        by_stars[gt.scene, gt.stars].append(gt)
    count = len(gts[0].stars)
    lengths = {scene.count("_") for scene in by_scene}

    def agreeing(reading: _Reading) -> list[_Reading]:
        choices = dict.fromkeys(combinations(reading.stars, count))
        return [gt for stars in choices for gt in by_stars.get((reading.scene, stars), ())]

    def same_scene(reading: _Reading) -> list[_Reading]:
        return by_scene.get(reading.scene, [])

    # If no `*` ever agrees, the truths' stand for something else, such as a time stamp.
    for find in (agreeing, same_scene) if gts[0].scene else (agreeing,):
        matches: list[Match] = []
        for longest, shortest in inputs:
            # If truths have scene names of this length, this one's truth is missing.
            found = find(longest) or ([] if longest.scene.count("_") in lengths else find(shortest))
            split = longest.name.place.split
            found = [gt for gt in found if gt.name.place.split in (split, None) or not split]
            if len(found) > 1:
                raise CandleError(
                    f"by these patterns, {longest.name.path} could belong to any of "
                    f"{name_some(gt.name.path for gt in found)}"
                )
            matches += (Match(longest.name, t.name, scene=t.scene or None) for t in found)
        if matches:
            return matches
    return []
