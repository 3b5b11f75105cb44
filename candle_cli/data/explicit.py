"""Pairs that the user states, with two name patterns or in a CSV file."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path, PurePath
from typing import NamedTuple
from unicodedata import normalize

from candle_cli.data.guess.layout import FoundPairs, Match, NoPairsError, sample_names
from candle_cli.data.guess.names import ParsedName, fold_case, parse_names, split_of
from candle_cli.data.guess.vocabulary import LIKELY_WORDS
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.runtime.settings import read_text

MAX_WILDCARDS = 4

MAX_CSV_BYTES = 50 * 10**6
_HEADER_LINES = 20
_COLUMNS = {
    "input": LIKELY_WORDS["input"],
    "gt": LIKELY_WORDS["truth"],
    "scene": "scenes?",
    "split": "splits?",
    "depth": "depths?",
    "normal": "normals?",
    "left_out": "left_out",
}
_FILE_COLUMNS = ("input", "gt", "depth", "normal")

_Row = dict[str, str]


class _PatternMatch(NamedTuple):
    name: ParsedName
    scene: str
    stars: tuple[str, ...]
    """The text that each `*` matched. A `*` for the file extension is not included."""


class _Pattern:
    def __init__(self, text: str) -> None:
        self.text = text
        path = fold_case(text.strip()).replace("\\", "/").removeprefix("./")
        self.parts = re.split(r"(\{scene\}|\.\*$|\*\*/|\*+)", path)
        if stray := re.search(r"\{[^}]*\}?|\}", "".join(self.parts[::2])):
            raise CandleError(
                f"the pattern {text} holds {stray[0]}; only {{scene}} and * are known"
            )
        if not 0 < sum(part != ".*" for part in self.parts[1::2]) <= MAX_WILDCARDS:
            raise CandleError(
                f"the pattern {text} needs {{scene}} or *, and at most {MAX_WILDCARDS} of them. "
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

    def read(self, name: ParsedName) -> list[_PatternMatch]:
        """Match a path twice: with the longest possible `{scene}`, then with the shortest.

        For example, `{scene}_*` matches `a_b_1` with the scene `a_b` or `a`. No match gives [].
        """
        readings = []
        for expression in self._expressions:
            if match := expression.fullmatch(fold_case(name.path.as_posix())):
                place = expression.groupindex.get("scene")
                stars = tuple(text for n, text in enumerate(match.groups(), 1) if n != place)
                readings.append(_PatternMatch(name, match[place] if place else "", stars))
        return readings


@dataclass(frozen=True)
class Patterns:
    """Pairs by two path patterns, such as `p{scene}_*.jpg` and `p{scene}_n.jpg`.

    Patterns are relative to the data set, and ignore letter case. An input and its ground truth
    must agree on `{scene}` and on each `*` of the ground truth's pattern. A `*` that only the
    input's pattern has lets a scene have several inputs.
    """

    input: str
    gt: str

    def __call__(self, root: Path, names: Sequence[ParsedName]) -> FoundPairs:
        input_pattern, gt_pattern = _Pattern(self.input), _Pattern(self.gt)
        if input_pattern.has_scene != gt_pattern.has_scene:
            raise CandleError("{scene} must be in both patterns, or in neither")
        if input_pattern.parts == gt_pattern.parts:
            raise CandleError(f"the input and ground truth patterns are both {self.input}")
        names = [name for name in names if name.path.suffix.lower() != ".npy"]
        inputs: list[list[_PatternMatch]] = []
        gts: list[_PatternMatch] = []
        for name in names:
            as_input, as_gt = input_pattern.read(name), gt_pattern.read(name)
            # A file that fits both belongs to the more specific pattern.
            if as_gt and not (
                as_input and input_pattern.literal_length > gt_pattern.literal_length
            ):
                gts.append(as_gt[0])
            elif as_input:
                inputs.append(as_input)
        for pattern, found in ((input_pattern, inputs), (gt_pattern, gts)):
            if not found:
                raise NoPairsError(
                    f"no image in {root} fits the pattern {pattern.text}, which is a path below "
                    f"that folder. It holds {sample_names(names) or 'no images'}"
                )
        matches = _pair_pattern_matches(inputs, gts)
        if not matches:
            raise NoPairsError(
                f"no pairs in {root}: {inputs[0][0].name.path} and {gts[0].name.path} fit the "
                "patterns, but no input and ground truth agree on {scene} and *"
            )
        used = {name.path for match in matches for name in (match.input, match.gt)}
        return FoundPairs(matches, [name for name in names if name.path not in used])


def _pair_pattern_matches(
    inputs: Sequence[Sequence[_PatternMatch]], gts: Sequence[_PatternMatch]
) -> list[Match]:
    by_scene: dict[str, list[_PatternMatch]] = defaultdict(list)
    by_stars: dict[tuple[str, tuple[str, ...]], list[_PatternMatch]] = defaultdict(list)
    for gt in gts:
        by_scene[gt.scene].append(gt)
        by_stars[gt.scene, gt.stars].append(gt)
    count = len(gts[0].stars)
    lengths = {scene.count("_") for scene in by_scene}

    def agreeing(reading: _PatternMatch) -> list[_PatternMatch]:
        choices = dict.fromkeys(combinations(reading.stars, count))
        return [gt for stars in choices for gt in by_stars.get((reading.scene, stars), ())]

    def same_scene(reading: _PatternMatch) -> list[_PatternMatch]:
        return by_scene.get(reading.scene, [])

    # If no `*` ever agrees, it is something like a time stamp, and `{scene}` alone decides.
    for find in (agreeing, same_scene) if gts[0].scene else (agreeing,):
        matches: list[Match] = []
        for longest, shortest in inputs:
            # If other scene names have as many words, the ground truth is missing: do not shorten.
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


@dataclass(frozen=True)
class PairList:
    """Pairs from a CSV file with the columns `input` and `gt`.

    `scene`, `split`, `depth` and `normal` are optional columns. Paths are relative to the data set,
    or absolute. A row with any text under `left_out` is skipped.
    """

    path: Path

    def is_reviewed(self) -> bool:
        """Whether the list has the column `left_out`, so the user chose which pairs to keep."""
        return any("left_out" in row for row in _read_rows(self.path).values())

    def __call__(self, root: Path, names: Sequence[ParsedName]) -> FoundPairs:
        rows = _read_rows(self.path)
        files = _FileLookup(root, names)
        matches: dict[PurePath, tuple[int, Match]] = {}
        unknown: dict[str, int] = {}
        listed = set()
        for line, row in rows.items():
            where = f"{self.path}, line {line}"
            image, gt, depth, normal = (
                files.find(row[column], where) if row.get(column) else None
                for column in _FILE_COLUMNS
            )
            if not image or not gt:
                raise CandleError(f"{where} has no {'gt' if image else 'input'}")
            listed |= {image.path, gt.path}
            if row.get("left_out"):
                continue
            split = split_of(normalize("NFKC", row["split"])) if "split" in row else None
            if "split" in row and not split:
                unknown.setdefault(row["split"], line)
                continue
            scene = fold_case(row["scene"]) if "scene" in row else None
            match = Match(image, gt, depth, normal, scene, split)
            earlier, other = matches.setdefault(image.path, (line, match))
            if other != match:
                raise CandleError(f"{where} and line {earlier} disagree about {image.path}")
        notes = [
            f"{self.path}, line {line}: left out the split {split}; known are train, val and test"
            for split, line in unknown.items()
        ]
        if not matches:
            raise NoPairsError(notes[0] if notes else f"{self.path} lists no pairs")
        if rest := [n for n in names if n.path not in listed and n.role not in ("depth", "normal")]:
            notes.append(f"left out, since {self.path} does not list them: {sample_names(rest, 4)}")
        kept = _drop_leaking_rows([match for _, match in matches.values()], notes)
        return FoundPairs(kept, notes=notes)


def _drop_leaking_rows(matches: list[Match], notes: list[str]) -> list[Match]:
    """Drop the training pairs whose scene is also in the validation or test split."""
    held_out = {match.scene for match in matches if match.scene and match.split in ("val", "test")}
    leaks = [match for match in matches if match.split == "train" and match.scene in held_out]
    if leaks:
        scenes = name_some(dict.fromkeys(match.scene for match in leaks))
        notes.append(
            f"left out {counted(len(leaks), 'training pair')} of held-out scenes: {scenes}"
        )
    return [match for match in matches if match.split != "train" or match.scene not in held_out]


class _FileLookup:
    """Finds a file by a path that a person typed, perhaps with backslashes or in another case."""

    def __init__(self, root: Path, names: Sequence[ParsedName]) -> None:
        self._root, self._names = root, names
        self._alike: dict[str, list[ParsedName]] = defaultdict(list)
        for name in names:
            self._alike[fold_case(name.path.as_posix())].append(name)

    def find(self, text: str, where: str) -> ParsedName:
        # `prepare` puts a quote before a name that a spreadsheet would take for a formula.
        typed = re.sub(r"^'(?=[-=+@])", "", text).replace("\\", "/")
        path = PurePath(os.path.relpath(self._root / typed, self._root))
        alike = self._alike.get(fold_case(path.as_posix()), [])
        if found := [name for name in alike if name.path == path or len(alike) == 1]:
            return found[0]
        if os.path.isfile(self._root / typed):
            return parse_names([path if not os.path.isabs(typed) else PurePath(typed)])[0]
        raise CandleError(
            f"{where}: no image at {self._root / typed}. Paths start at {self._root}, which holds "
            f"{sample_names(self._names, 4) or 'no images'}"
        )


def _column_of(title: str) -> str | None:
    words = "_".join(re.findall(r"[^\W_]+", fold_case(normalize("NFKC", title))))
    word = re.sub(r"_(path|file|filename|name|image|id)$", "", words)
    return next((name for name, names in _COLUMNS.items() if re.fullmatch(names, word)), None)


def _read_rows(path: Path) -> dict[int, _Row]:
    """The non-empty rows below the header, by line number. Empty cells are left out."""
    if not path.is_file():
        raise CandleError(f"no list of pairs at {path}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise CandleError(f"{path} is a spreadsheet; save it as CSV UTF-8")
    if path.stat().st_size > MAX_CSV_BYTES:
        raise CandleError(
            f"{path} is over the limit of {MAX_CSV_BYTES // 10**6} MB for a list of pairs"
        )
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for _, header in zip(range(_HEADER_LINES), reader, strict=False):
                columns = _columns(header, path)
                if columns.keys() >= {"input", "gt"}:
                    table = [(reader.line_num, cells) for cells in reader if cells != header]
                    return _filled_rows(table, columns, len(header), path)
        except csv.Error as error:
            raise CandleError(f"{path}, line {reader.line_num}: {error}") from error
    first = text.strip().partition("\n")[0][:80]
    raise CandleError(f"{path} needs a header with the columns input and gt; it starts {first!r}")


def _columns(header: Sequence[str], path: Path) -> dict[str, int]:
    """The index of each known column. The exact title `input` wins over a synonym like `source`."""
    places: dict[str, list[int]] = defaultdict(list)
    for place, title in enumerate(header):
        if column := _column_of(title):
            places[column].append(place)
    columns = {}
    for column, found in places.items():
        found = [place for place in found if fold_case(header[place].strip()) == column] or found
        if len(found) > 1 and places.keys() >= {"input", "gt"}:
            titles = name_some(header[place] for place in found)
            raise CandleError(f"{path} has several columns for {column}: {titles}; keep one")
        columns[column] = found[0]
    return columns


def _filled_rows(
    table: list[tuple[int, list[str]]], columns: dict[str, int], width: int, path: Path
) -> dict[int, _Row]:
    rows = {}
    for line, cells in table:
        if any(cell.strip() for cell in cells[width:]):
            raise CandleError(
                f"{path}, line {line} has more cells than the header; quote its names"
            )
        padded = [*cells, *[""] * width]
        row = {name: cell for name, place in columns.items() if (cell := padded[place].strip())}
        if row:
            rows[line] = ({"left_out": ""} if "left_out" in columns else {}) | row
    for column in ("scene", "split"):
        blank = [line for line, row in rows.items() if column not in row]
        if 0 < len(blank) < len(rows):
            raise CandleError(f"{path}, line {blank[0]} has no {column}; fill it in on every row")
    return rows
