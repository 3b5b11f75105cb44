"""`candle ensemble`: blend the members into a folder that can be scored and packaged."""

import json
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from numpy.typing import DTypeLike

from candle_cli.data.dataset import is_synthetic
from candle_cli.data.leakage import find_leakage, mixed_data
from candle_cli.data.matching import match_versions, scenes_of
from candle_cli.doubts import is_allowed, refuse
from candle_cli.ensemble.blend import BLEND_FILE, Blend, blend_images
from candle_cli.ensemble.members import (
    Group,
    Member,
    group_by_image,
    make_blend,
    read_blend,
    stored_name,
)
from candle_cli.imaging.arrays import size_of
from candle_cli.imaging.files import ImageFile, check_same_size
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.tags import Tags
from candle_cli.imaging.writing import reduced_to_format, write_image
from candle_cli.inference.folder import FolderOptions
from candle_cli.inference.jobs import Job, check_output
from candle_cli.inference.photo_files import result_dtype, result_name
from candle_cli.inference.settings import FileSettings
from candle_cli.results import ResultSet
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import real_path
from candle_cli.storage.hashing import text_hash
from candle_cli.storage.output_folder import OutputFolder, lock_folder
from candle_cli.storage.records import WORKSPACE, ImageRecord, Lineage, Provenance, RunRecord
from candle_cli.version import __version__

if TYPE_CHECKING:
    from candle_cli.ensemble.fit import BlendFit


class EnsembleResult(NamedTuple):
    blend: Blend
    record: RunRecord
    fit: "BlendFit | None"
    befores: dict[str, Path]
    """What a report shows beside each result: its input if known, or else the first member's."""


def blend_members(
    names: Sequence[str],
    output: Path,
    *,
    weights: Sequence[float] = (),
    gt: Path | None = None,
    blend_file: Path | None = None,
    inputs: Path | None = None,
    options: FolderOptions,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> EnsembleResult:
    """Blend with fixed `weights`, with the blend in `blend_file`, or with one fitted to `gt`.

    Members that are models are first run on `inputs`, with `options`.
    """
    # Check the members, the ground truth and the output folder before any model runs.
    if blend_file:
        blend = read_blend(blend_file, names, progress)
    else:
        blend = make_blend(names, [[weight] for weight in weights or [1.0] * len(names)])
    given = ResultSet.open(inputs, role="input") if inputs else None
    members = [Member.open(n, given, options.assets, progress) for n in compress(names, blend.used)]
    has_models = any(member.jobs for member in members)
    if not has_models and options != FolderOptions(files=options.files):
        progress.notice("no member is a model, so the options for running one have no effect")
    groups = group_by_image(members, progress)
    first = [group[0] for group in groups]
    gts, fitted_on = _ground_truth(members, gt, progress) if gt else ([], {})
    result_names = [image.name for image in first]
    takes_format_of_inputs = given is not None and options.files.format == "same"
    if given and takes_format_of_inputs:
        originals = match_versions(first, given.images, given.location, partial=True)
        pairs = zip(result_names, originals, strict=True)
        result_names = [name.with_suffix(original.name.suffix) for name, original in pairs]
    jobs = [
        Job(group[0].path, result_name(name, options.files), _image_record(members, group))
        for name, group in zip(result_names, groups, strict=True)
    ]
    # No model has run yet, so a model's file in each group is its input, whose depth is wanted.
    depths = {
        job.name: options.files.bit_depth or (16 if any(map(ImageFile.has_16_bits, group)) else 8)
        for job, group in zip(jobs, groups, strict=True)
    }

    also = [BLEND_FILE] if gt else []
    is_own_blend = blend_file and real_path(blend_file) == real_path(output / BLEND_FILE)
    keep = [BLEND_FILE] if is_own_blend else []
    protected = [file.path for group in (*groups, gts) for file in group]
    paths = [*map(Path, names), inputs, options.maps, gt, blend_file]
    sources = [path for path in paths if path and path.exists()]
    with lock_folder(output, "ensemble", sources, overwrite=overwrite, progress=progress) as folder:
        check_output(folder, jobs, also=also, keep=keep, protected=protected)

        # Run the models, fit the blend, and write it. A second run reuses the models' results.
        members = [member.run(output / WORKSPACE, options, progress) for member in members]
        groups, fit = group_by_image(members), None
        if gt:
            from candle_cli.ensemble.fit import fit_blend  # SciPy is slow to import.

            chosen = [groups[n] for n in fitted_on], [gts[n] for n in fitted_on]
            fit = fit_blend(*chosen, list(fitted_on.values()), progress)
            blend = make_blend(
                names,
                fit.weights.round(6).tolist(),
                size=fit.size,
                extra_data=is_synthetic(gt),
                allowed=Provenance.of(m.results.lineage for m in members).with_overridden().allowed,
            )
            members = list(compress(members, blend.used))
            groups = [list(compress(group, blend.used)) for group in groups]

        settings = (options.settings.document() if has_models else {}) | options.files.document()
        if takes_format_of_inputs:  # A release's script must then pass --inputs too.
            settings["format_of_inputs"] = True
        # A release runs the members in 16 bits, so its script must be told the blend's depth.
        if len(set(depths.values())) == 1:
            settings["bit_depth"] = depths[jobs[0].name]
        record = _run_record(blend, members, settings)
        named = {job.name: group for job, group in zip(jobs, groups, strict=True)}
        details = record.details()
        folder.begin(
            record.settings, [*named, *also], keep=keep, protected=protected, details=details
        )
        if gt:
            with folder.writing(BLEND_FILE) as path:
                blend.write(path)
        writer = _Writer(members, blend, folder, options.files, depths)
        record = record.with_images(writer.write_all(named, progress))
        folder.finish(record.details())

    shown = match_versions(first, given.images, given.location, partial=True) if given else first
    recorded = (Path("" if given else job.made_from.input) for job in jobs)
    befores = (path if path.is_file() else s.path for path, s in zip(recorded, shown, strict=True))
    return EnsembleResult(blend, record, fit, dict(zip(named, befores, strict=True)))


def _ground_truth(
    members: Sequence[Member], folder: Path, progress: Progress
) -> tuple[list[ImageFile], dict[int, str]]:
    """Each image's ground truth, and the index and scene of those that no member has trained on."""
    first, *others = (member.results for member in members)
    gts = first.ground_truth(folder, progress)
    for results in others:
        results.ground_truth(folder)
    check_same_size(list(zip(first.images, gts, strict=True)))
    scenes = dict(enumerate(scenes_of(first.images, gts)))
    seen = {m.name: set().union(*find_leakage(m.results.lineage.trained_on, gts)) for m in members}
    unseen = {n: scene for n, scene in scenes.items() if not any(n in s for s in seen.values())}
    if len(unseen) == len(scenes):
        return gts, scenes
    problem = (
        f"{' and '.join(filter(seen.get, seen))} trained on {len(scenes) - len(unseen)} of the "
        f"{len(scenes)} images in {folder}"
    )
    if is_allowed("trained-on") or len(set(unseen.values())) < 2:
        refuse("trained-on", f"{problem}. Fit the blend on pairs that every member held out")
        return gts, scenes
    progress.notice(f"{problem}, so the blend is fitted on the other {len(unseen)}")
    return gts, unseen


@dataclass(frozen=True)
class _Writer:
    members: Sequence[Member]
    blend: Blend
    folder: OutputFolder
    files: FileSettings
    depths: Mapping[str, int]

    def write_all(self, groups: dict[str, Group], progress: Progress) -> dict[str, ImageRecord]:
        written = map_ahead(lambda item: self._write(*item), groups.items(), min(core_count(), 2))
        with closing(written):
            records = dict(
                zip(groups, progress.track("blending", written, len(groups)), strict=True)
            )
        for name, record in records.items():
            for note in record.notes:
                progress.notice(f"{name}: {note}")
        return records

    def _write(self, name: str, group: Group) -> ImageRecord:
        photos = list(map_ahead(ImageFile.photo, group))
        started = time.perf_counter()
        dtype = result_dtype(name, self.files, is_input_deep=self.depths[name] == 16)
        blended = reduced_to_format(self._blend(photos, dtype), Path(name).suffix)
        record = _image_record(self.members, group, time.perf_counter() - started)
        record = record.model_copy(update={"notes": blended.notes})
        del photos
        with self.folder.writing(name, record.model_dump()) as path:
            write_image(path, blended, self.files.quality)
        return record

    def _blend(self, photos: Sequence[Photo], dtype: DTypeLike) -> Photo:
        """The alpha, the profile and the tags each come from the first member that has any."""
        alpha = next((each.alpha for each in photos if each.alpha is not None), None)
        profile = next((each.profile for each in photos if each.profile), None)
        tags = next((each.tags for each in photos if each.tags), Tags())
        images = [each.in_profile(profile).without_hidden_colours() for each in photos]
        weights = self.blend.matrix_at(size_of(images[0]))[self.blend.used]
        pixels = blend_images(images, weights, self.blend.wavelet, dtype)
        notes = (
            f"{m.name}: {note}"
            for m, p in zip(self.members, photos, strict=True)
            for note in p.notes
        )
        return Photo(pixels, alpha, profile, tags, tuple(notes)).as_dtype(dtype)


def _run_record(blend: Blend, members: Sequence[Member], settings: dict[str, Any]) -> RunRecord:
    """The ensemble's record, made from those of its `members` that have a weight above 0."""
    records = [member.results.run for member in members]
    lineages = [member.results.lineage for member in members]
    own = Provenance(extra_data=blend.extra_data, allowed=blend.allowed)
    lineage = Lineage.of([*lineages, own, mixed_data(each.trained_on for each in lineages)])
    # The device is unknown if any member's is. Otherwise it is a GPU if any member ran on one.
    known = [record for record in records if record and record.device]
    lead = max(known, key=lambda record: record.device != "cpu") if known == records else None
    nested = (record and record.without_lists() for record in records)
    identity = [[r and r.weights_sha256 for r in records], blend.matrix[blend.used].tolist()]
    return RunRecord(
        **lineage.with_overridden().document(),
        command="ensemble",
        settings=settings | {"blend": blend.document()},
        weights=" + ".join(stored_name(member.name) for member in members),
        weights_sha256=text_hash(json.dumps(identity)),
        members=tuple(next(nested) if is_used else None for is_used in blend.used),
        candle_version=__version__,
        device=lead.device if lead else None,
        device_name=lead.device_name if lead else "",
    )


def _image_record(members: Sequence[Member], group: Group, seconds: float = 0) -> ImageRecord:
    """One blended image's record. Its time is that of the members plus `seconds` of blending."""
    parts = [member.results.record_of(file) for member, file in zip(members, group, strict=True)]
    times = [part.seconds for part in parts]
    known = next((part for part in parts if part.input), ImageRecord())
    return ImageRecord(
        seconds=None if None in times else seconds + sum(filter(None, times)),
        input=known.input,
        source=known.source,
        origins=tuple(dict.fromkeys(origin for part in parts for origin in part.origins)),
        data_files={path: sha256 for part in parts for path, sha256 in part.data_files.items()},
        mode="ensemble",
    )
