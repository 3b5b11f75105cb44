"""Which input becomes which output, settled before any work."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath

from candle_cli.data.maps import MAP_SUFFIXES
from candle_cli.data.names import Counterparts, plain
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.images import IMAGE_SUFFIXES, find_images
from candle_cli.runtime.files import find_files
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.records import RUN_RECORD


@dataclass(frozen=True)
class Job:
    source: Path
    name: str
    """The output's path in the output folder."""
    map_file: Path | None = None


def plan_jobs(
    inputs: Sequence[Path], output: Path, suffix: str, progress: Progress = SILENT
) -> list[Job]:
    jobs: dict[str, Job] = {}
    for given in inputs:
        for source, relative in _sources(given, output, progress):
            job = Job(source, relative.with_suffix(suffix).as_posix())
            # Names that differ only in case are one file on macOS and Windows.
            other = jobs.setdefault(plain(job.name), job)
            if other is not job and other.source.resolve() != source.resolve():
                raise CandleError(
                    f"{other.source} and {source} would both be written as {output / job.name}; "
                    "rename one"
                )
    sources = {job.source.resolve() for job in jobs.values()}
    if lost := [
        output / job.name for job in jobs.values() if (output / job.name).resolve() in sources
    ]:
        raise CandleError(
            f"the results would overwrite the inputs {name_some(lost, 3)}; choose another folder"
        )
    return list(jobs.values())


def _sources(given: Path, output: Path, progress: Progress) -> list[tuple[Path, Path]]:
    if given.is_file():
        return [(given, Path(given.name))]
    if not given.is_dir():
        raise CandleError(f"{given} does not exist")
    found = [(path, path.relative_to(given)) for path in find_images(given)]
    if not output.resolve().is_relative_to(given.resolve()):
        return found
    inner = output.resolve().relative_to(given.resolve())
    holds_photos = (
        output.is_dir()
        and find_files(output, IMAGE_SUFFIXES)
        and not (output / RUN_RECORD).is_file()
    )
    if not inner.parts or holds_photos:
        raise CandleError(f"the output folder {output} holds inputs; choose another folder")
    progress.notice(f"the output folder {output} lies in {given}, and is not searched for inputs")
    return [(path, relative) for path, relative in found if not relative.is_relative_to(inner)]


def with_maps(jobs: Sequence[Job], folder: Path) -> list[Job]:
    maps = Counterparts(
        (path.relative_to(folder), path) for path in find_files(folder, MAP_SUFFIXES)
    )
    jobs = [replace(job, map_file=maps.find(PurePath(job.name), shared=False)) for job in jobs]
    if lacking := [job.source for job in jobs if job.map_file is None]:
        raise CandleError(f"no map in {folder} for {name_some(lacking)}")
    return jobs
