"""Deciding which input becomes which output file, before any image is restored."""

import os
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path, PurePath

from candle_cli.data.guess.names import fold_case, role_of
from candle_cli.data.guess.partners import pair_names
from candle_cli.data.maps import MAP_SUFFIXES
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.files import ImageFile, is_zip, list_images
from candle_cli.imaging.reading import IMAGE_SUFFIXES
from candle_cli.inference.photo_files import result_name
from candle_cli.inference.settings import FileSettings
from candle_cli.results import ResultSet
from candle_cli.runtime.parallel import map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import find_files, real_path
from candle_cli.storage.hashing import joined_hashes, short_hash
from candle_cli.storage.output_folder import OutputFolder
from candle_cli.storage.records import RUN_RECORD, ImageRecord, Lineage


@dataclass(frozen=True)
class Job:
    source: Path
    name: str
    """The output's path in the output folder."""
    made_from: ImageRecord
    """What is known of the result before it is made: its input, and any earlier model's time."""
    lineage: Lineage | None = None
    """That of `source`, if it is itself a result."""
    map_file: Path | None = None

    @property
    def content(self) -> str:
        """The hashes of the files that the result is made from."""
        return f"{self.made_from.source} {joined_hashes(self.map_file)}".rstrip()


def plan_jobs(
    inputs: Sequence[Path], output: Path, files: FileSettings, progress: Progress = SILENT
) -> list[Job]:
    jobs: dict[str, Job] = {}
    for given in inputs:
        for job in jobs_for(ResultSet.of(given, _sources(given, output)), files, progress):
            # Names that differ only in case are one file on macOS and Windows.
            other = jobs.setdefault(fold_case(job.name), job)
            if other is not job and real_path(other.source) != real_path(job.source):
                raise CandleError(
                    f"{other.source} and {job.source} would both be written as "
                    f"{output / job.name}; rename one"
                )
    return list(jobs.values())


def jobs_for(inputs: ResultSet, files: FileSettings, progress: Progress = SILENT) -> list[Job]:
    """A job for each image. The images may be an earlier model's results."""

    def job(image: ImageFile) -> Job:
        earlier, own = inputs.record_of(image), []
        with suppress(CandleError):  # The job will fail, and say why.
            own = [short_hash(image.path)]
        made_from = ImageRecord(
            seconds=earlier.seconds,
            input=os.path.abspath(image.path),
            source=joined_hashes(image.path),
            origins=(*own, *earlier.origins),
            data_files=earlier.data_files,
        )
        name = result_name(image.name, files)
        return Job(image.path, name, made_from, inputs.lineage if inputs.runs else None)

    return list(progress.track("reading", map_ahead(job, inputs.images), len(inputs.images)))


def inherited_by(jobs: Iterable[Job]) -> list[Lineage]:
    return list({id(job.lineage): job.lineage for job in jobs if job.lineage}.values())


def _sources(given: Path, output: Path) -> list[ImageFile]:
    if given.is_symlink():
        given.stat()  # This raises an error that says whether the link is broken or a loop.
    if is_zip(given):
        raise CandleError(f"{given} is a zip; unpack it first")
    found = list_images(given)
    if not (given.is_dir() and real_path(output).is_relative_to(real_path(given))):
        return found
    inner = real_path(output).relative_to(real_path(given))
    holds_images = (
        output.is_dir()
        and find_files(output, IMAGE_SUFFIXES)
        and not (output / RUN_RECORD).is_file()
    )
    if not inner.parts or holds_images:
        raise CandleError(f"the output folder {output} holds inputs; choose another folder")
    return [image for image in found if not image.name.is_relative_to(inner)]


def check_output(
    folder: OutputFolder,
    jobs: Sequence[Job],
    *,
    also: Collection[str] = (),
    keep: Iterable[str] = (),
    protected: Iterable[Path] = (),
) -> None:
    """Refuse to replace an input, a data set's file, or the result of another input."""
    never = [*protected, *(job.source for job in jobs)]
    others = []
    for job in jobs:
        if not (path := folder.path / job.name).exists():
            continue
        if file := folder.files.get(job.name):
            earlier = ImageRecord(**file.details)
            if earlier.input != job.made_from.input and not earlier.may_share_input(job.made_from):
                others.append(job.name)
        elif _is_part_of_data_set(path, job.source):
            never.append(path)
    folder.check([*(job.name for job in jobs), *also], keep=keep, protected=never)
    folder.refuse_loss(others, "came from other inputs")


def _is_part_of_data_set(path: Path, source: Path) -> bool:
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
