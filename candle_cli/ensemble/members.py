"""An ensemble's members: sets of results, or models that are run to make such sets."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePath
from typing import Any

from candle_cli.checkpoints.assets import Assets, bundled_models, find_checkpoint, is_model_name
from candle_cli.data.matching import match_versions
from candle_cli.doubts import refuse
from candle_cli.ensemble.blend import Blend
from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.files import ImageFile, check_same_size, is_zip
from candle_cli.inference.folder import FolderOptions, run_jobs
from candle_cli.inference.jobs import Job, inherited_by, jobs_for
from candle_cli.inference.settings import FileSettings
from candle_cli.results import ResultSet
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.hashing import file_hash, json_hash
from candle_cli.storage.output_folder import lock_folder
from candle_cli.storage.records import Lineage, RunRecord, is_run_folder

Group = Sequence[ImageFile]
"""Every member's result for one input image."""


@dataclass(frozen=True)
class Member:
    name: str
    results: ResultSet
    """For a model that has not run yet, its inputs stand in for the images."""
    jobs: Sequence[Job] = ()
    """What such a model has still to do."""

    @classmethod
    def open(
        cls, name: str, inputs: ResultSet | None, assets: Assets, progress: Progress
    ) -> "Member":
        if not _is_model(name):
            results = ResultSet.open(Path(name), progress)
            if inputs:
                found = match_versions(results.images, inputs.images, inputs.location, partial=True)
                results.check_inputs(results.images, found)
            return cls(name, results)
        if inputs is None or is_zip(inputs.location):
            raise CandleError(f"the member {name} is a model; name a folder of --inputs for it")
        from candle_cli.checkpoints.checkpoint import open_checkpoint  # It imports torch.

        jobs = jobs_for(inputs, FileSettings(), progress)
        lineage = Lineage.of([open_checkpoint(name, assets).training, *inherited_by(jobs)])
        records = {job.source: job.made_from for job in jobs}
        planned = ResultSet(inputs.location, inputs.images, lineage, records, has_record=True)
        return cls(name, planned, jobs)

    def run(self, scratch: Path, options: FolderOptions, progress: Progress) -> "Member":
        """If the member is a model, run it into a folder in `scratch`."""
        if not self.jobs:
            return self
        from candle_cli.checkpoints.checkpoint import open_checkpoint

        # The results are saved with 16 bits, so that only the blend is rounded.
        options = replace(options, files=FileSettings(bit_depth=16))
        place = scratch / json_hash([self.name, [job.name for job in self.jobs]])[:16]
        checkpoint = open_checkpoint(self.name, options.assets, progress)
        with lock_folder(place, "infer", [self.results.location]) as folder:
            failed = run_jobs(self.jobs, folder, checkpoint, options, progress).failed
        if failed:
            raise CandleError(name_some(failed.values(), 3))
        paths = {PurePath(job.name): place / job.name for job in self.jobs}
        images = [ImageFile(name, path, path.read_bytes) for name, path in paths.items()]
        return Member(self.name, ResultSet.of(place, images))


def stored_name(name: str) -> str:
    """A member's name in a blend file or a page. An absolute path would name the user's folders."""
    return PurePath(name).name if PurePath(name).is_absolute() else name


def _is_model(name: str) -> bool:
    if Path(name).is_dir() or is_zip(Path(name)):
        return is_run_folder(Path(name))
    if not is_model_name(name) and not Path(name).is_file():
        raise CandleError(
            f"the member {name} is not a folder, a file, or one of {', '.join(bundled_models())}"
        )
    return True


def _weights_hash(name: str) -> str | None:
    if _is_model(name):
        return file_hash(find_checkpoint(name))
    record = RunRecord.read_in(Path(name))
    return record.weights_sha256 if record else None


def group_by_image(members: Sequence[Member], progress: Progress = SILENT) -> list[Group]:
    """For each input image, every member's result. Their names, sizes and inputs must agree."""
    first, *others = sets = [member.results for member in members]
    columns = (
        match_versions(first.images, o.images, o.location, progress=progress) for o in others
    )
    groups: list[Group] = list(zip(first.images, *columns, strict=True))
    check_same_size(groups)
    odd = []
    for group in groups:
        made = [results.record_of(image) for results, image in zip(sets, group, strict=True)]
        if not all(one.may_share_input(other) for one in made for other in made):
            odd.append(group[0].name)
    if odd:
        refuse(
            "other-inputs",
            f"the members made {name_some(odd, 3)} from different input files. Run them all on "
            "the same inputs",
        )
    return groups


def make_blend(names: Sequence[str], weights: Sequence[Sequence[float]], **fields: Any) -> Blend:
    """A blend with one row of `weights` for each named member."""
    entries = [
        {"name": stored_name(name), "weights_sha256": _weights_hash(name), "weights": row}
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
    hashes = [saved.weights_sha256 for saved in blend.members], list(map(_weights_hash, names))
    stems = [PurePath(each.name).name for each in blend.members], [PurePath(n).name for n in names]
    is_identified = hashes[0] == hashes[1] and all(hashes[0])
    for before, now in () if is_identified else (hashes, stems):
        if any(new and new != old and new in before for old, new in zip(before, now, strict=True)):
            raise CandleError(f"the members are in another order than in {path}: {order}")
    rows = zip(names, *hashes, strict=True)
    if others := [name for name, before, now in rows if before and now and before != now]:
        refuse(
            "other-members",
            f"{path} was fitted for other weights than those of {name_some(others)}. Fit the "
            "blend again, with --fit",
        )
    if blend.size is None and blend.matrix.shape[1] > 1:
        progress.notice(
            f"{path} gives no size, so its bands are counted in pixels. To make them scale with "
            "the image, add the size that it is meant for"
        )
    return blend
