"""`candle check-submission`: check any submission zip, without extracting it."""

import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.files import list_images, open_zip, read_entry
from candle_cli.imaging.reading import IMAGE_SUFFIXES, decode, read_header
from candle_cli.imaging.sizes import Size
from candle_cli.results import ResultSet
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import is_hidden
from candle_cli.submission import rules
from candle_cli.submission.rules import MAX_README_BYTES, README, readme_problems


@dataclass(frozen=True)
class ZipCheck:
    count: int
    problems: list[str]
    """What the leaderboard would reject or mis-score."""
    warnings: list[str]
    allowed: Sequence[str] = ()
    """The checks that were overridden to make the zip, or to check it."""


def check_submission(path: Path, inputs: Path | None, progress: Progress = SILENT) -> ZipCheck:
    """Check the challenge's rules and, if candle wrote the zip, what its record says."""
    given = ResultSet.open(inputs, role="input") if inputs else None
    found = check_zip(path, rules.expected_sizes(given) if given else None, progress)
    if found.problems or path.suffix.lower() != ".zip":
        return found
    results = ResultSet.of(path, list_images(path))
    if given:
        by_stem = {image.name.stem: image for image in given.images}
        try:
            results.check_inputs(results.images, [by_stem[r.name.stem] for r in results.images])
        except CandleError as error:
            found.problems.append(str(error))
    return replace(found, allowed=results.lineage.with_overridden().allowed)


def check_zip(
    path: Path, expected: Mapping[str, Size] | None = None, progress: Progress = SILENT
) -> ZipCheck:
    with open_zip(path) as archive:
        names = Counter(archive.namelist())
        nested = [name for name in names if "/" in name or "\\" in name]
        top = [name for name in names if name not in nested and name != README]
        pngs = [name for name in top if name.endswith(".png")]
        others = [name for name in top if not name.endswith(".png")]
        misnamed = [name for name in others if Path(name).suffix.lower() in IMAGE_SUFFIXES]
        faults = {
            "the scorer looks in no folder; zip the files themselves": nested,
            "in the zip twice": [name for name, count in names.items() if count > 1],
            "the scorer counts only names that end in .png": misnamed,
            "hidden files that the scorer would count as images": list(filter(is_hidden, pngs)),
        }
        problems = [f"{fault}: {name_some(found)}" for fault, found in faults.items() if found]
        warnings = rules.size_warnings(path.stat().st_size)
        if stray := [name for name in others if name not in misnamed]:
            warnings.append(f"not part of a submission: {name_some(stray)}")
        if not pngs:
            problems.append("there is no PNG at the top level")
        if expected is not None:
            problems += rules.name_problems(pngs, expected)
        problems += _check_readme(archive)

        checks = map_ahead(partial(_check_image, archive, expected or {}), pngs)
        for found in progress.track("checking", checks, len(pngs)):
            problems += found
    return ZipCheck(len(pngs), problems, warnings)


def _check_readme(archive: zipfile.ZipFile) -> list[str]:
    if README not in archive.namelist():
        return [f"there is no {README} at the top level"]
    entry = archive.getinfo(README)
    if entry.file_size > MAX_README_BYTES:
        return [f"{README} has {entry.file_size:,} bytes, over the limit of {MAX_README_BYTES:,}"]
    try:
        return readme_problems(read_entry(archive, entry))
    except CandleError as error:
        return [str(error)]


def _check_image(archive: zipfile.ZipFile, expected: Mapping[str, Size], name: str) -> list[str]:
    try:
        data = read_entry(archive, archive.getinfo(name))
        header = read_header(data, name)
        differences = ", ".join(rules.format_differences(header, decode(data, name)))
    except CandleError as error:
        return [str(error)]
    problems = [f"{name} is not an 8-bit RGB PNG: {differences}"] if differences else []
    return problems + rules.size_problems(name, header.size, expected)
