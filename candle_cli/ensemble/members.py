"""An ensemble's members: folders of results, or models that are run to make such folders."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from candle_cli.checkpoints.assets import bundled_models, find_checkpoint
from candle_cli.data.leakage import trained_on_by
from candle_cli.data.results import check_distinct, match_versions, select_role
from candle_cli.ensemble.blend import Blend
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.files import ImageFile, check_same_size, list_images
from candle_cli.inference.folder import FolderOptions, run_jobs
from candle_cli.inference.jobs import jobs_for
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.hashing import file_hash
from candle_cli.storage.migrations import remove_old_member_outputs
from candle_cli.storage.output_folder import lock_folder
from candle_cli.storage.records import (
    ImageRecord,
    Results,
    RunRecord,
    read_results,
    require_finished,
)


@dataclass(frozen=True)
class Member:
    name: str
    images: list[ImageFile]
    """The member's results. For a model that has not run yet, these are its inputs."""
    location: Path
    weights: Path | None = None
    """The checkpoint of a model that has not run yet."""
    results: Results | None = None

    @classmethod
    def open(cls, name: str, inputs: Path | None, progress: Progress) -> "Member":
        if Path(name).is_dir():
            require_finished(Path(name))
            images = select_role("result", list_images(Path(name)), progress)
            return cls.of_results(name, Path(name), images, progress)
        weights = _member_checkpoint(name)
        if inputs is None:
            raise CandleError(
                f"the member {name} is a model; name the images to run it on with --inputs"
            )
        images = select_role("input", list_images(inputs))
        check_distinct(images)
        return cls(name, images, inputs, weights)

    @classmethod
    def of_results(
        cls, name: str, folder: Path, images: list[ImageFile], progress: Progress
    ) -> "Member":
        results = read_results(folder, [file.path for file in images], progress)
        check_distinct(images)
        places = [place for place, names in results.status.names.items() if names]
        if nested := [(a, b) for a in places for b in places if a in b.parents]:
            raise CandleError(
                f"{nested[0][0]} holds a second run in {nested[0][1]}; give each run a folder of "
                "its own, and keep neither inside the other"
            )
        return cls(name, images, folder, results=results)

    @property
    def record(self) -> RunRecord | None:
        """The record of the run that made all of its images, if there is one."""
        return self.results.record if self.results else None

    @property
    def trained_on(self) -> frozenset[str]:
        return trained_on_by(self.results.runs if self.results else ())

    def record_of(self, file: ImageFile) -> ImageRecord:
        return (self.results.images.get(file.path) if self.results else None) or ImageRecord()


def _member_checkpoint(name: str) -> Path:
    if name not in bundled_models() and not Path(name).is_file():
        raise CandleError(
            f"the member {name} is not a folder, a file, or one of {', '.join(bundled_models())}"
        )
    return find_checkpoint(name)


def _member_hash(name: str) -> str | None:
    """The hash of a member's weights. None for a folder without a record."""
    if not Path(name).is_dir():
        return file_hash(_member_checkpoint(name))
    record = RunRecord.read_in(Path(name))
    return record.weights_sha256 if record else None


def group_by_image(
    members: Sequence[Member], progress: Progress = SILENT
) -> list[tuple[ImageFile, ...]]:
    """For each input image, every member's result. Their names and sizes must agree."""
    first, *others = members
    columns = [
        first.images,
        *(
            match_versions(first.images, other.images, other.location, progress=progress)
            for other in others
        ),
    ]
    groups = list(zip(*columns, strict=True))
    check_same_size(groups)
    return groups


def note_other_inputs(
    members: Sequence[Member], groups: Sequence[Sequence[ImageFile]], progress: Progress
) -> None:
    """Warn if members ran on different inputs. Validation and test images may share names."""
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
    """Run each member that is a model into a folder in `scratch`, one model at a time."""
    # The members are saved with 16 bits, so that only the blend is rounded to 8.
    options = replace(options, bit_depth=16, overwrite=False)
    models = [member.weights for member in members if member.weights]
    for weights in models[1:]:
        from candle_cli.checkpoints.checkpoint import open_checkpoint  # It imports torch.

        open_checkpoint(weights, options.assets)  # Report a bad file before the first model runs.
    return [
        _run_model(member, scratch / str(number), options, progress) if member.weights else member
        for number, member in enumerate(members)
    ]


def _run_model(member: Member, place: Path, options: FolderOptions, progress: Progress) -> Member:
    jobs = jobs_for(member.location, [(p.path, p.name) for p in member.images], ".png")
    remove_old_member_outputs(place)
    with lock_folder(place, "infer", [member.location]) as folder:
        result = run_jobs(jobs, folder, member.weights, options, progress)
    if result.failed:
        raise CandleError(name_some(result.failed.values(), 3))
    paths = {Path(job.name): place / job.name for job in jobs}
    images = [ImageFile(name, path, path.read_bytes) for name, path in paths.items()]
    return Member.of_results(member.name, place, images, progress)


def make_blend(names: Sequence[str], weights: Sequence[Sequence[float]], **fields: Any) -> Blend:
    """A blend with one row of `weights` for each named member."""
    entries = [
        {"name": name, "weights_sha256": _member_hash(name), "weights": row}
        for name, row in zip(names, weights, strict=True)
    ]
    return Blend.parse({"members": entries, **fields}, "--weight")


def read_blend(path: Path, names: Sequence[str], progress: Progress) -> Blend:
    """Read a saved blend for the named members.

    Members are matched by order, because their folders have other names for validation and test.
    """
    blend = Blend.read(path)
    order = ", ".join(saved.name for saved in blend.members)
    if len(blend.members) != len(names):
        raise CandleError(f"{path} is for {counted(len(blend.members), 'member')}: {order}")
    hashes = [_member_hash(name) or "" for name in names]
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
            "if it was fitted on images of another size, fit it again or add that size"
        )
    return blend
