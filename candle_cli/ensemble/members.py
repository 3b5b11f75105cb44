"""An ensemble's members: folders of results, or models that are run to make such folders."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePath
from typing import Any

from candle_cli.checkpoints.assets import bundled_models, find_checkpoint
from candle_cli.data.results import check_distinct, match_versions, select_role
from candle_cli.ensemble.blend import Blend
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.imaging.sizes import format_size
from candle_cli.inference.folder import FolderOptions, run_jobs
from candle_cli.inference.jobs import jobs_for
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.output_folder import lock_folder
from candle_cli.storage.records import (
    FolderRecord,
    ImageRecord,
    Results,
    RunRecord,
    read_results,
    require_finished,
)


@dataclass(frozen=True)
class ModelOptions:
    """How the members that are models are run."""

    inputs: Path | None = None
    running: FolderOptions = field(default_factory=FolderOptions)


@dataclass(frozen=True)
class Member:
    name: str
    pictures: list[ImageFile]
    """For a model that has not run yet, its inputs."""
    location: Path
    weights: Path | None = None
    """The file of a model that has not run yet."""
    results: Results | None = None

    @classmethod
    def open(cls, name: str, inputs: Path | None, progress: Progress) -> "Member":
        if Path(name).is_dir():
            require_finished(Path(name))
            pictures = select_role("result", list_images(Path(name)), progress)
            return cls.of_results(name, Path(name), pictures, progress)
        weights = find_model(name)
        if inputs is None:
            raise CandleError(
                f"the member {name} is a model; name the images to run it on with --inputs"
            )
        pictures = select_role("input", list_images(inputs))
        check_distinct(pictures)
        return cls(name, pictures, inputs, weights)

    @classmethod
    def of_results(
        cls, name: str, folder: Path, pictures: list[ImageFile], progress: Progress
    ) -> "Member":
        results = read_results(folder, [picture.path for picture in pictures], progress)
        check_distinct(pictures)
        return cls(name, pictures, folder, results=results)

    @property
    def record(self) -> RunRecord | None:
        """The record that vouches for all of its pictures, if there is one."""
        return self.results.record if self.results else None

    def record_of(self, picture: ImageFile) -> ImageRecord:
        return (self.results.images.get(picture.path) if self.results else None) or ImageRecord()


def find_model(name: str) -> Path:
    if name not in bundled_models() and not Path(name).is_file():
        raise CandleError(
            f"the member {name} is no folder or file, nor one of {', '.join(bundled_models())}"
        )
    return find_checkpoint(name)


def weights_hash(name: str) -> str | None:
    """What tells a member from others, without reading its images."""
    if not Path(name).is_dir():
        return file_hash(find_model(name))
    record = RunRecord.read_in(Path(name))
    return record.weights_sha256 if record else None


def line_up(members: Sequence[Member], progress: Progress = SILENT) -> list[tuple[ImageFile, ...]]:
    """For each image, every member's picture of it. Their names and sizes must agree."""
    first, *others = members
    columns = [
        first.pictures,
        *(
            match_versions(first.pictures, other.pictures, other.location, progress=progress)
            for other in others
        ),
    ]
    groups = list(zip(*columns, strict=True))
    check_sizes(groups)
    return groups


def check_sizes(groups: Sequence[Sequence[ImageFile]]) -> None:
    odd = []
    for first, *others in groups:
        due = first.header().size
        sizes = ((other, other.header().size) for other in others)
        odd += [
            f"{other.path} is {format_size(size)} but {first.path} is {format_size(due)}"
            for other, size in sizes
            if size != due
        ]
    if odd:
        raise CandleError(f"the sizes differ in {counted(len(odd), 'image')}: {name_some(odd, 3)}")


def note_other_inputs(
    members: Sequence[Member], groups: Sequence[Sequence[ImageFile]], progress: Progress
) -> None:
    """Validation and test images may have the same names and sizes."""
    odd = [
        group[0].name
        for group in groups
        if len({m.record_of(p).input_sha256 for m, p in zip(members, group, strict=True)} - {None})
        > 1
    ]
    if odd:
        progress.notice(f"the members made {name_some(odd, 3)} from different input files")


def run_models(
    members: Sequence[Member], scratch: Path, options: FolderOptions, progress: Progress
) -> list[Member]:
    """Run the models in turn, so that one is in memory at a time. Each becomes a folder."""
    # 16 bits keep an output to 1/257 of an 8-bit step, so that only the blend is rounded.
    options = replace(options, bit_depth=16, overwrite=False)
    models = [member.weights for member in members if member.weights]
    for weights in models[1:]:
        options.open(weights)  # A bad second file should not wait for the first's run.
    return [
        _run_model(member, scratch / str(number), options, progress) if member.weights else member
        for number, member in enumerate(members)
    ]


def _run_model(member: Member, place: Path, options: FolderOptions, progress: Progress) -> Member:
    jobs = jobs_for(member.location, [(p.path, p.name) for p in member.pictures], ".png")
    if (earlier := FolderRecord.read_in(place)) and earlier.format_version == 1:
        shutil.rmtree(place)
    with lock_folder(place, "infer", [member.location]) as folder:
        result = run_jobs(jobs, folder, member.weights, options, progress)
    if result.failed:
        raise CandleError(name_some(result.failed.values(), 3))
    paths = {Path(job.name): place / job.name for job in jobs}
    pictures = [ImageFile(name, path, path.read_bytes) for name, path in paths.items()]
    return Member.of_results(member.name, place, pictures, progress)


def blend_of(names: Sequence[str], weights: Sequence[Sequence[float]], **facts: Any) -> Blend:
    entries = [
        {"name": name, "weights_sha256": weights_hash(name), "weights": shares}
        for name, shares in zip(names, weights, strict=True)
    ]
    return Blend.parse({"members": entries, **facts}, "--weight")


def saved_blend(path: Path, names: Sequence[str], progress: Progress) -> Blend:
    """Folders are named differently for validation and test, so members go by their order."""
    blend = Blend.read(path)
    order = ", ".join(saved.name for saved in blend.members)
    if len(blend.members) != len(names):
        raise CandleError(f"{path} is for {counted(len(blend.members), 'member')}: {order}")
    hashes = [weights_hash(name) or "" for name in names]
    saved_hashes = [saved.weights_sha256 or "" for saved in blend.members]
    saved_names = [PurePath(saved.name).name for saved in blend.members]
    for before, now in ((saved_hashes, hashes), (saved_names, [PurePath(n).name for n in names])):
        if before != now and sorted(before) == sorted(now):
            raise CandleError(f"the members are in another order than in {path}: {order}")
    pairs = zip(names, saved_hashes, hashes, strict=True)
    if others := [name for name, before, now in pairs if before and now and before != now]:
        progress.notice(f"{path} was fitted for other weights than those of {name_some(others)}")
    if blend.size is None and blend.matrix.shape[1] > 1:
        progress.notice(
            f"{path} gives no size, so its bands are counted in pixels; "
            "at another size than it was made for, fit it again or add its size"
        )
    return blend
