"""Deciding which input becomes which output file, before any image is restored."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path, PurePath

from candle_cli.data.guess.names import fold_case, role_of
from candle_cli.data.guess.partners import pair_names
from candle_cli.data.maps import MAP_SUFFIXES
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.io import IMAGE_SUFFIXES, find_images
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import find_files, real_path
from candle_cli.storage.records import RUN_RECORD, Provenance, read_results


@dataclass(frozen=True)
class Job:
    source: Path
    name: str
    """The output's path in the output folder."""
    map_file: Path | None = None
    earlier_seconds: float = 0
    """The time that an earlier model spent on `source`, if that is itself a result."""
    provenance: Provenance | None = None
    """The provenance of `source`, if that is itself a result."""


def plan_jobs(
    inputs: Sequence[Path], output: Path, suffix: str, progress: Progress = SILENT
) -> list[Job]:
    jobs: dict[str, Job] = {}
    for given in inputs:
        for job in jobs_for(given, _sources(given, output, progress), suffix):
            # Names that differ only in case are one file on macOS and Windows.
            other = jobs.setdefault(fold_case(job.name), job)
            if other is not job and real_path(other.source) != real_path(job.source):
                raise CandleError(
                    f"{other.source} and {job.source} would both be written as "
                    f"{output / job.name}; rename one"
                )
    return list(jobs.values())


def jobs_for(given: Path, sources: Sequence[tuple[Path, PurePath]], suffix: str) -> list[Job]:
    """Make a job for each (file, relative name) in `given`. An unfinished folder is refused."""
    results = read_results(given, [source for source, _ in sources])
    provenance = results.provenance if results.runs else None
    return [
        Job(
            source,
            name.with_suffix(suffix).as_posix(),
            earlier_seconds=(results.images[source].seconds or 0) if results.record else 0,
            provenance=provenance,
        )
        for source, name in sources
    ]


def _sources(given: Path, output: Path, progress: Progress) -> list[tuple[Path, Path]]:
    if given.is_file():
        return [(given, Path(given.name))]
    if not given.is_dir():
        if given.is_symlink():
            given.stat()  # This raises an error that says whether the link is broken or a loop.
        raise CandleError(f"{given} does not exist")
    found = [(path, path.relative_to(given)) for path in find_images(given)]
    if not real_path(output).is_relative_to(real_path(given)):
        return found
    inner = real_path(output).relative_to(real_path(given))
    holds_images = (
        output.is_dir()
        and find_files(output, IMAGE_SUFFIXES)
        and not (output / RUN_RECORD).is_file()
    )
    if not inner.parts or holds_images:
        raise CandleError(f"the output folder {output} holds inputs; choose another folder")
    progress.notice(f"the output folder {output} lies in {given}, and is not searched for inputs")
    return [(path, relative) for path, relative in found if not relative.is_relative_to(inner)]


def is_part_of_data_set(path: Path, source: Path) -> bool:
    """Whether `path` is named like ground truth or an input, where it differs from `source`."""
    parts, other = real_path(path).parts, real_path(source).parts
    shared = takewhile(lambda pair: pair[0] == pair[1], zip(parts[:-2], other, strict=False))
    own = PurePath(*parts[len(list(shared)) :])
    # A result has its input's name, so `0_in.png` is no sign of an input. Its folder's name is.
    folder_roles = {role_of(folder / "_") for folder in own.parents}
    return role_of(own) == "truth" or bool(folder_roles & {"truth", "input"})


def with_maps(jobs: Sequence[Job], folder: Path) -> list[Job]:
    maps = find_files(folder, MAP_SUFFIXES)
    found = pair_names([PurePath(job.name) for job in jobs], [m.relative_to(folder) for m in maps])
    pairs = list(zip(jobs, found, strict=True))
    if missing := [job.source for job, number in pairs if number is None]:
        raise CandleError(f"no map in {folder} for {name_some(missing)}")
    return [replace(job, map_file=maps[number]) for job, number in pairs if number is not None]
