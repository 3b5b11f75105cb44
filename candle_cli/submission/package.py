"""`candle package-submission`: write the zip, and check it before it gets its final name.

The zip has no folders, and the same results always give the same bytes.
"""

import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from statistics import fmean

import numpy as np

from candle_cli.data.guess.names import fold_case
from candle_cli.data.matching import match_versions
from candle_cli.doubts import refuse
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging import png
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.reading import decode_photo, read_header
from candle_cli.imaging.sizes import Size
from candle_cli.imaging.writing import encode
from candle_cli.results import ResultSet
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import Progress
from candle_cli.storage.output_file import OutputFile
from candle_cli.storage.records import RUN_RECORD, ImageRecord, RunRecord
from candle_cli.storage.zip_record import ZipRecord
from candle_cli.submission import rules
from candle_cli.submission.check import check_zip
from candle_cli.submission.rules import README, Readme
from candle_cli.submission.settings import PackageOptions

_ENTRY_DATE = (1980, 1, 1, 0, 0, 0)


@dataclass(frozen=True)
class PackageResult:
    count: int
    readme: Readme
    converted: dict[str, list[str]]
    """The images that were converted to 8-bit RGB PNG, and how each differed from that."""
    warnings: list[str]
    allowed: Sequence[str]


@dataclass(frozen=True)
class _Entry:
    """One image, ready for the zip."""

    data: bytes = b""
    format_differences: Sequence[str] = ()
    problems: Sequence[str] = ()


def write_submission(
    folder: Path, target: Path, stated: PackageOptions, inputs: Path | None, progress: Progress
) -> PackageResult:
    """Zip the results in `folder`. If there are problems, raise one error that lists them all."""
    if target.suffix.lower() != ".zip" or target.is_dir():
        raise CandleError(f"the output must be a .zip file, and {target} is not")
    output = OutputFile.claim(
        target, "package-submission", overwrite=stated.overwrite, inputs=[folder]
    )
    results = ResultSet.open(folder, progress, partial=bool(inputs))
    given = ResultSet.open(inputs, role="input") if inputs else None
    expected = rules.expected_sizes(given) if given else None
    sources = _inputs_of(results, given, progress) if given else results.images
    named = sorted(zip(map(_entry_name, sources), results.images, strict=True), key=itemgetter(0))
    names = [name for name, _ in named]
    repeats = Counter(map(fold_case, names))
    problems = [
        f"{image.path} shares the name {name} with another image"
        for name, image in named
        if repeats[fold_case(name)] > 1
    ]
    problems += rules.name_problems(names, expected) if expected else []
    readme = None
    try:
        readme = _make_readme(results, stated)
    except CandleError as error:
        problems.append(str(error))

    record = _zip_record(results, named)
    *extras, last_extra = record.extra_fields(len(named) + 1)

    # Every image is read even after a problem, so that the error lists all problems at once.
    converted = {}
    entries = map_ahead(lambda pair: _as_entry(*pair, expected or {}, bool(results.runs)), named)
    with output.writing() as unfinished:
        with zipfile.ZipFile(unfinished, "w") as archive:
            tracked = progress.track("packing", entries, len(names))
            for entry, name, extra in zip(tracked, names, extras, strict=True):
                problems += entry.problems
                if entry.format_differences:
                    converted[name] = list(entry.format_differences)
                if not problems:
                    _add(archive, name, entry.data, extra)
            if problems or readme is None:
                raise _refusal(problems)
            _add(archive, README, readme.text().encode(errors="replace"), last_extra)
        findings = check_zip(unfinished, expected, progress)
        if findings.problems:
            raise _refusal(findings.problems)
        if any(RunRecord.read_in(place) != run for place, run in results.runs.items()):
            raise _refusal([f"another command wrote to {folder} meanwhile"])
    for kind in dict.fromkeys(map(tuple, converted.values())):
        alike = name_some(name for name, own in converted.items() if tuple(own) == kind)
        progress.notice(f"converted to 8-bit RGB PNG from {', '.join(kind)}: {alike}")
    if not inputs:
        progress.notice("names and sizes were not checked; add --inputs to check them")
    return PackageResult(findings.count, readme, converted, findings.warnings, record.allowed)


def _zip_record(results: ResultSet, named: Sequence[tuple[str, ImageFile]]) -> ZipRecord:
    """The results' lineage and the hashes of their inputs, without any path or time."""
    images = {
        name: ImageRecord(input=Path(made.input).name, source=made.source, origins=made.origins)
        for name, image in named
        if (made := results.record_of(image)).input
    }
    return ZipRecord(**results.lineage.with_overridden().document(), images=images)


def _inputs_of(results: ResultSet, inputs: ResultSet, progress: Progress) -> Sequence[ImageFile]:
    """Each result's input, whose name it gets in the zip. Without a match, the results."""
    try:
        sources = match_versions(results.images, inputs.images, inputs.location)
    except CandleError:
        return results.images  # `name_problems` will list the missing and extra names.
    results.check_inputs(results.images, sources)
    pairs = zip(results.images, sources, strict=True)
    if renamed := [f"{p.name} as {_entry_name(s)}" for p, s in pairs if p.name.stem != s.name.stem]:
        progress.line(f"named like their inputs in the zip: {name_some(renamed, 3)}")
    return sources


def _entry_name(image: ImageFile) -> str:
    return f"{image.name.stem}.png"


def _refusal(problems: Sequence[str]) -> CandleError:
    if len(problems) == 1:
        return CandleError(f"nothing was written: {problems[0]}")
    heading = f"nothing was written, because of {len(problems)} problems:"
    return CandleError("\n  ".join([heading, *problems]))


def _as_entry(name: str, image: ImageFile, expected: Mapping[str, Size], is_ours: bool) -> _Entry:
    """The alpha of candle's result is its input's. That of another tool's may be a mistake."""
    try:
        data = image.data()
        header, photo = read_header(data, image.path), decode_photo(data, image.path)
        problems = rules.size_problems(name, header.size, expected)
        if name.encode(errors="replace").decode() != name:
            problems.append(f"the name of {image.path} is not UTF-8, as a zip needs; rename it")
        if not (is_ours or photo.is_opaque):
            problems.append(f"{image.path} has transparent pixels; flatten it onto a background")
    except (CandleError, OSError) as error:
        return _Entry(problems=[str(error)])
    format_differences = rules.format_differences(header, photo.pixels)
    if format_differences:
        data = encode(photo.on_white().as_dtype(np.uint8), ".png")
    return _Entry(png.only_pixels(data, also=png.COLOUR), format_differences, problems)


def _add(archive: zipfile.ZipFile, name: str, data: bytes, extra: bytes) -> None:
    """Add a file with a fixed date and permissions, and uncompressed, since PNG is compressed."""
    entry = zipfile.ZipInfo(name, date_time=_ENTRY_DATE)
    entry.create_system, entry.external_attr, entry.extra = 3, 0o100644 << 16, extra
    archive.writestr(entry, data)


def _make_readme(results: ResultSet, stated: PackageOptions) -> Readme:
    """Take each value from the user or from the run's record. A missing value is an error."""
    description = " ".join([stated.description, *results.uses_of_test_inputs()])
    runtime, on_cpu = stated.runtime, stated.on_cpu
    if run := results.run:
        times = [image.seconds for image in results.records.values()]
        if runtime is None and None not in times:
            runtime = fmean(time or 0 for time in times)
        if on_cpu is None and run.device:
            on_cpu = run.device == "cpu"
    extra_data = results.lineage.extra_data if stated.extra_data is None else stated.extra_data
    if results.lineage.extra_data and not extra_data:
        refuse("extra-data", "these weights were trained on extra data. Leave out --no-extra-data")
    if runtime is None or on_cpu is None or extra_data is None:
        flags = {
            "--runtime SECONDS": runtime,
            "--cpu or --gpu": on_cpu,
            "--extra-data or --no-extra-data": extra_data,
        }
        absent = "; ".join(flag for flag, value in flags.items() if value is None)
        raise CandleError(f"{_why_unknown(results)} give {absent}")
    return Readme(runtime, on_cpu, extra_data, description)


def _why_unknown(results: ResultSet) -> str:
    if results.run and results.run.extra_data is None:
        return f"{RUN_RECORD} does not say whether all training data was the challenge's own, so"
    if results.run:
        return f"{RUN_RECORD} does not say, so"
    if len(results.runs) > 1:
        return f"{results.location} holds the results of {len(results.runs)} runs. Name one, or"
    return f"no {RUN_RECORD} describes all images in {results.location}, so"
