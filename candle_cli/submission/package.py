"""`candle package-submission`: write the zip, and check it before it gets its final name.

The zip has no folders, and the same images always give the same bytes.
"""

import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np

from candle_cli.data.guess.names import fold_case
from candle_cli.data.results import match_versions, select_role
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import convert
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.imaging.io import decode, encode, is_opaque, read_header
from candle_cli.imaging.sizes import Size
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import atomic_write
from candle_cli.storage.output_file import check_output_file
from candle_cli.storage.records import (
    RUN_RECORD,
    FolderRecord,
    Results,
    changed_files,
    read_results,
    require_finished,
)
from candle_cli.submission import rules
from candle_cli.submission.check import check_zip
from candle_cli.submission.rules import README, Readme

TEST_INPUTS_NOTE = (
    "Finetuned on training pairs that were retrieved with the unlabelled test inputs."
)
_ENTRY_DATE = (1980, 1, 1, 0, 0, 0)


@dataclass(frozen=True)
class StatedValues:
    """The readme's values that the user gave as flags. None means: take it from the record."""

    runtime: float | None = None
    on_cpu: bool | None = None
    extra_data: bool | None = None
    description: str = ""


@dataclass(frozen=True)
class PackageResult:
    count: int
    readme: Readme
    converted: dict[str, list[str]]
    """The images that were converted to 8-bit RGB PNG, and how each differed from that."""
    warnings: list[str]


@dataclass(frozen=True)
class _Entry:
    """One image, ready for the zip."""

    data: bytes = b""
    format_differences: Sequence[str] = ()
    problems: Sequence[str] = ()


def write_submission(
    folder: Path,
    target: Path,
    stated: StatedValues,
    inputs: Path | None = None,
    progress: Progress = SILENT,
) -> PackageResult:
    """Zip the results in `folder`. If there are problems, raise one error that lists them all."""
    if target.suffix.lower() != ".zip" or target.is_dir():
        raise CandleError(f"the output must be a .zip file, and {target} is not")
    check_output_file(target, "package-submission", _is_own_zip)
    require_finished(folder)
    images = select_role("result", list_images(folder), progress)
    results = read_results(folder, [image.path for image in images], progress)
    expected = rules.expected_sizes(inputs) if inputs else None
    sources = _inputs_of(images, inputs, results, progress) if inputs else images
    named = sorted(zip(map(_entry_name, sources), images, strict=True), key=lambda pair: pair[0])
    names, images = [name for name, _ in named], [image for _, image in named]
    problems = [] if expected is None else rules.name_problems(dict.fromkeys(names), expected)
    absent = [*results.status.removed, *results.status.failed]
    if absent and not inputs:
        problems.append(
            f"the run's results lack {name_some(absent)}. Repeat the command that made them or, "
            "if they are not wanted, name the challenge's inputs with --inputs"
        )
    repeats = Counter(map(fold_case, names))
    problems += (
        f"{image.path} shares the name {name} with another image"
        for image, name in zip(images, names, strict=True)
        if repeats[fold_case(name)] > 1
    )
    readme = None
    try:
        readme = _make_readme(folder, results, stated, progress)
    except CandleError as error:
        problems.append(str(error))

    # Every image is read even after a problem, so that the error lists all problems at once.
    converted = {}
    entries = map_ahead(lambda pair: _as_entry(*pair, expected or {}), named)
    with atomic_write(target) as unfinished:
        with zipfile.ZipFile(unfinished, "w") as archive:
            for entry, name in zip(
                progress.track("packing", entries, len(names)), names, strict=True
            ):
                problems += entry.problems
                if entry.format_differences:
                    converted[name] = list(entry.format_differences)
                if not problems:
                    _add(archive, name, entry.data)
            if problems or readme is None:
                raise _refusal(problems)
            _add(archive, README, readme.text().encode(errors="replace"))
        findings = check_zip(unfinished, expected, progress)
        if findings.problems:
            raise _refusal(findings.problems)
        if any(FolderRecord.read_in(p) != r for p, r in results.status.records.items()):
            raise _refusal([f"another command wrote to {folder} meanwhile"])
    return PackageResult(findings.count, readme, converted, findings.warnings)


def _is_own_zip(path: Path) -> bool:
    """Our zips end with the readme, and all their entries have the same fixed date."""
    try:
        with zipfile.ZipFile(path) as archive:
            entries = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        return False
    dates = {entry.date_time for entry in entries}
    return dates == {_ENTRY_DATE} and entries[-1].filename == README


def _inputs_of(
    images: Sequence[ImageFile], inputs: Path, results: Results, progress: Progress
) -> Sequence[ImageFile]:
    """Each result's input, whose name it gets in the zip. If they do not match, return `images`."""
    try:
        sources = match_versions(images, select_role("input", list_images(inputs)), inputs)
    except CandleError:
        return images  # `name_problems` will list the missing and extra names.
    pairs = list(zip(images, sources, strict=True))
    if renamed := [f"{p.name} as {_entry_name(s)}" for p, s in pairs if p.name.stem != s.name.stem]:
        progress.notice(f"named like their inputs in the zip: {name_some(renamed, 3)}")
    # Validation and test images may have the same names and sizes.
    made_from = {s.path: results.images[p.path].input_sha256 for p, s in pairs if results.record}
    if others := changed_files(made_from):
        progress.notice(f"the results were made from other files than {name_some(others, 3)}")
    return sources


def _entry_name(image: ImageFile) -> str:
    return f"{image.name.stem}.png"


def _refusal(problems: Sequence[str]) -> CandleError:
    if len(problems) == 1:
        return CandleError(f"nothing was written: {problems[0]}")
    return CandleError(
        "\n  ".join(
            [f"nothing was written, because of {counted(len(problems), 'problem')}:", *problems]
        )
    )


def _as_entry(name: str, image: ImageFile, expected: Mapping[str, Size]) -> _Entry:
    try:
        data = image.data()
        header, pixels = read_header(data, image.path), decode(data, image.path)
        problems = rules.size_problems(name, header.size, expected)
        if name.encode(errors="replace").decode() != name:
            problems.append(f"the name of {image.path} is not UTF-8, as a zip needs; rename it")
        if header.has_alpha and not is_opaque(data, image.path):
            problems.append(f"{image.path} has transparent pixels; flatten it onto a background")
    except (CandleError, OSError) as error:
        return _Entry(problems=[str(error)])
    format_differences = rules.format_differences(header, pixels)
    if format_differences:
        data = encode(convert(pixels, np.uint8), ".png", header.profile)
    return _Entry(data, format_differences, problems)


def _add(archive: zipfile.ZipFile, name: str, data: bytes) -> None:
    """Add a file with a fixed date and permissions, and uncompressed, since PNG is compressed."""
    entry = zipfile.ZipInfo(name, date_time=_ENTRY_DATE)
    entry.create_system, entry.external_attr = 3, 0o100644 << 16
    archive.writestr(entry, data)


def _make_readme(
    folder: Path, results: Results, stated: StatedValues, progress: Progress
) -> Readme:
    """Take each value from the user or from the run's record. A missing value is an error."""
    notes = [TEST_INPUTS_NOTE] if results.provenance.used_test_inputs else []
    description = " ".join([stated.description, *notes])
    record, runtime, on_cpu = results.record, stated.runtime, stated.on_cpu
    if record:
        times = [image.seconds for image in results.images.values()]
        if runtime is None and None not in times:
            runtime = fmean(time or 0 for time in times)
        if on_cpu is None and record.device:
            on_cpu = record.device == "cpu"
    extra_data = results.provenance.extra_data if stated.extra_data is None else stated.extra_data
    if results.provenance.extra_data and not extra_data:
        progress.notice("you stated --no-extra-data, but these weights were trained on extra data")
    if runtime is None or on_cpu is None or extra_data is None:
        flags = {
            "--runtime SECONDS": runtime,
            "--cpu or --gpu": on_cpu,
            "--extra-data or --no-extra-data": extra_data,
        }
        absent = "; ".join(flag for flag, value in flags.items() if value is None)
        raise CandleError(f"{_why_unknown(folder, results)} give {absent}")
    return Readme(runtime, on_cpu, extra_data, description)


def _why_unknown(folder: Path, results: Results) -> str:
    if results.record and results.record.extra_data is None:
        return f"{RUN_RECORD} does not say whether all training data was the challenge's own, so"
    if results.record:
        return f"{RUN_RECORD} does not say, so"
    if len(results.runs) > 1:
        return f"{folder} holds the results of {len(results.runs)} runs. Name one of them, or"
    if not results.runs:
        return f"{folder} has no {RUN_RECORD} of results, so"
    unrecorded = name_some([*results.status.changed, *results.status.added], 3)
    return (
        f"{RUN_RECORD} does not match {unrecorded or 'all images'}, so another model may have made "
        "them. Make the folder again or, to submit these images as they are,"
    )
