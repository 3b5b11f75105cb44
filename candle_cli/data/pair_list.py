"""Pairs from a CSV file with the columns `input` and `gt`, and perhaps `scene` and `split`."""

import csv
import io
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from candle_cli.data.finding import Found, Match, NoPairsError, sample_names
from candle_cli.data.names import Name, plain, read_names, split_of
from candle_cli.data.vocabulary import LIKELY_WORDS
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.runtime.settings import read_text

MAX_BYTES = 50 * 10**6
_HEADER_LINES = 20
_COLUMNS = {
    "input": LIKELY_WORDS["input"],
    "gt": LIKELY_WORDS["truth"],
    "scene": "scenes?",
    "split": "splits?",
    "depth": "depths?",
    "normal": "normals?",
}
_FILE_COLUMNS = ("input", "gt", "depth", "normal")

_Row = dict[str, str]


@dataclass(frozen=True)
class PairList:
    """Its paths lie below the data set, or are absolute."""

    path: Path

    def __call__(self, root: Path, names: Sequence[Name]) -> Found:
        rows = _read_rows(self.path)
        files = _Files(root, names)
        matches: dict[PurePath, tuple[int, Match]] = {}
        unknown: dict[str, int] = {}
        listed = set()
        for line, row in rows.items():
            where = f"{self.path}, line {line}"
            lit, gt, depth, normal = (
                files.find(row[column], where) if row.get(column) else None
                for column in _FILE_COLUMNS
            )
            if not lit or not gt:
                raise CandleError(f"{where} has no {'gt' if lit else 'input'}")
            listed |= {lit.path, gt.path}
            split = split_of(row["split"]) if "split" in row else None
            if "split" in row and not split:
                unknown.setdefault(row["split"], line)
                continue
            scene = plain(row["scene"]) if "scene" in row else None
            match = Match(lit, gt, depth, normal, scene, split)
            earlier, other = matches.setdefault(lit.path, (line, match))
            if other != match:
                raise CandleError(f"{where} and line {earlier} disagree about {lit.path}")
        notes = [
            f"{self.path}, line {line}: left out the split {split}; known are train, val and test"
            for split, line in unknown.items()
        ]
        if not matches:
            raise NoPairsError(notes[0] if notes else f"{self.path} lists no pairs")
        if rest := [n for n in names if n.path not in listed and n.role not in ("depth", "normal")]:
            notes.append(f"left out, since {self.path} does not list them: {sample_names(rest, 4)}")
        kept = _without_held_out([match for _, match in matches.values()], notes)
        return Found(kept, notes=notes)


def _without_held_out(matches: list[Match], notes: list[str]) -> list[Match]:
    held_out = {match.scene for match in matches if match.scene and match.split in ("val", "test")}
    leaks = [match for match in matches if match.split == "train" and match.scene in held_out]
    if leaks:
        scenes = name_some(dict.fromkeys(match.scene for match in leaks))
        notes.append(
            f"left out {counted(len(leaks), 'training pair')} of held-out scenes: {scenes}"
        )
    return [match for match in matches if match.split != "train" or match.scene not in held_out]


class _Files:
    """Finds a file as a person typed it: with backslashes, or in another letter case."""

    def __init__(self, root: Path, names: Sequence[Name]) -> None:
        self._root, self._names = root, names
        self._alike: dict[str, list[Name]] = defaultdict(list)
        for name in names:
            self._alike[plain(name.path.as_posix())].append(name)

    def find(self, text: str, where: str) -> Name:
        # `prepare` puts a quote before a name that a spreadsheet would take for a formula.
        typed = re.sub(r"^'(?=[-=+@])", "", text).replace("\\", "/")
        path = PurePath(os.path.relpath(self._root / typed, self._root))
        alike = self._alike.get(plain(path.as_posix()), [])
        if found := [name for name in alike if name.path == path or len(alike) == 1]:
            return found[0]
        if os.path.isfile(self._root / typed):
            return read_names([path if not os.path.isabs(typed) else PurePath(typed)])[0]
        raise CandleError(
            f"{where}: no image at {self._root / typed}. Paths start at {self._root}, which holds "
            f"{sample_names(self._names, 4) or 'no images'}"
        )


def _column_of(title: str) -> str | None:
    words = "_".join(re.findall(r"[^\W_]+", plain(title)))
    word = re.sub(r"_(path|file|filename|name|image|id)$", "", words)
    return next((name for name, names in _COLUMNS.items() if re.fullmatch(names, word)), None)


def _read_rows(path: Path) -> dict[int, _Row]:
    """The filled rows below the header, by line. A column that is empty throughout is left out."""
    if not path.is_file():
        raise CandleError(f"no list of pairs at {path}")
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise CandleError(f"{path} is a spreadsheet; save it as CSV UTF-8")
    if path.stat().st_size > MAX_BYTES:
        raise CandleError(
            f"{path} is over the limit of {MAX_BYTES // 10**6} MB for a list of pairs"
        )
    text = read_text(path)
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            for _, header in zip(range(_HEADER_LINES), reader, strict=False):
                columns = _columns(header, path)
                if columns.keys() >= {"input", "gt"}:
                    table = [(reader.line_num, cells) for cells in reader if cells != header]
                    return _filled(table, columns, len(header), path)
        except csv.Error as error:
            raise CandleError(f"{path}, line {reader.line_num}: {error}") from error
    first = text.strip().partition("\n")[0][:80]
    raise CandleError(f"{path} needs a header with the columns input and gt; it starts {first!r}")


def _columns(header: Sequence[str], path: Path) -> dict[str, int]:
    """A column's own name outranks another word for it, such as `source` for `input`."""
    places: dict[str, list[int]] = defaultdict(list)
    for place, title in enumerate(header):
        if column := _column_of(title):
            places[column].append(place)
    columns = {}
    for column, found in places.items():
        found = [place for place in found if plain(header[place].strip()) == column] or found
        if len(found) > 1 and places.keys() >= {"input", "gt"}:
            titles = name_some(header[place] for place in found)
            raise CandleError(f"{path} has several columns for {column}: {titles}; keep one")
        columns[column] = found[0]
    return columns


def _filled(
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
            rows[line] = row
    for column in ("scene", "split"):
        blank = [line for line, row in rows.items() if column not in row]
        if 0 < len(blank) < len(rows):
            raise CandleError(f"{path}, line {blank[0]} has no {column}; fill it in on every row")
    return rows
