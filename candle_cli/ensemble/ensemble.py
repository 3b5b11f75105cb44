"""`candle ensemble`: blend the members into a folder that can be scored and packaged."""

import json
import shutil
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from candle_cli.data.dataset import is_synthetic
from candle_cli.data.leakage import mixed_data, note_seen
from candle_cli.data.results import match_ground_truth, match_versions, scenes_of, select_role
from candle_cli.ensemble.blend import BLEND_FILE, Blend, blend_images
from candle_cli.ensemble.members import (
    Member,
    group_by_image,
    make_blend,
    note_other_inputs,
    read_blend,
    run_models,
)
from candle_cli.imaging.arrays import size_of
from candle_cli.imaging.files import ImageFile, check_same_size, list_images
from candle_cli.imaging.io import write_image
from candle_cli.inference.folder import FolderOptions
from candle_cli.inference.jobs import is_part_of_data_set
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import real_path
from candle_cli.storage.hashing import text_hash
from candle_cli.storage.output_folder import OutputFolder, lock_folder
from candle_cli.storage.records import ImageRecord, Provenance, RunRecord, verify_folder
from candle_cli.version import __version__

if TYPE_CHECKING:
    from candle_cli.ensemble.fit import BlendFit

_MEMBER_OUTPUTS = ".members"
"""The subfolder for the models' results before blending. An interrupted run resumes from it."""

Group = Sequence[ImageFile]
"""Every member's result for one input image."""


@dataclass(frozen=True)
class EnsembleResult:
    blend: Blend
    record: RunRecord
    fit: "BlendFit | None"
    first_images: dict[str, ImageFile]
    """For each result, the first member's image. If that member is a model, its input."""


def blend_members(
    names: Sequence[str],
    output: Path,
    *,
    weights: Sequence[float] = (),
    gt: Path | None = None,
    blend_file: Path | None = None,
    inputs: Path | None = None,
    options: FolderOptions | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> EnsembleResult:
    """Blend with fixed `weights`, with the blend in `blend_file`, or with one fitted to `gt`.

    Members that are models are first run on `inputs`, with `options`.
    """
    options = options or FolderOptions()

    # Check the members, the ground truth and the output folder before any model runs.
    if blend_file:
        blend = read_blend(blend_file, names, progress)
    else:
        blend = make_blend(names, [[weight] for weight in weights or [1.0] * len(names)])
    members = [Member.open(name, inputs, progress) for name in compress(names, blend.used)]
    has_models = any(member.weights for member in members)
    if not has_models and options != FolderOptions():
        progress.notice("no member is a model, so the options for running one have no effect")
    first = [group[0] for group in group_by_image(members, progress)]
    gts = match_ground_truth(first, gt, progress=progress) if gt else []
    check_same_size(list(zip(first, gts, strict=False)))
    if gt:
        verify_folder(gt, [file.path for file in gts], progress)

    outputs = {file.name.with_suffix(".png").as_posix(): file for file in first}
    planned = [*outputs, *([BLEND_FILE] if gt else [])]
    given = [*map(Path, names), inputs, options.maps, gt, blend_file]
    sources = [path for path in given if path and path.exists()]
    with lock_folder(output, "ensemble", sources, overwrite=overwrite, progress=progress) as folder:
        blend_is_in_output = blend_file and real_path(blend_file) == real_path(output / BLEND_FILE)
        keep = [BLEND_FILE] if blend_is_in_output else []
        protected = [
            *(file.path for member in members for file in member.images),
            *(file.path for file in gts),
            *(
                output / name
                for name, file in outputs.items()
                if name not in folder.files
                and (output / name).exists()
                and is_part_of_data_set(output / name, file.path)
            ),
        ]
        folder.check(planned, keep=keep, protected=protected)

        # Run the models, fit the blend, and write the blended images.
        members = run_models(members, output / _MEMBER_OUTPUTS, options, progress)
        groups: Sequence[Group] = group_by_image(members)
        note_other_inputs(members, groups, progress)
        fit = None
        if gt:
            from candle_cli.ensemble.fit import fit_blend  # SciPy is slow to import.

            for member in members:
                note_seen(member.name, member.trained_on, gts, progress, role="--fit")
            fit = fit_blend(groups, gts, scenes_of(first, gts), progress)
            fitted = fit.weights.round(6).tolist()
            blend = make_blend(names, fitted, size=fit.size, extra_data=is_synthetic(gt))
            members = list(compress(members, blend.used))
            groups = [list(compress(group, blend.used)) for group in groups]

        settings = options.settings.document() if has_models else {}
        record = _run_record(blend, members, settings)
        folder.begin(
            record.settings, planned, keep=keep, protected=protected, details=record.details()
        )
        if gt:
            with folder.writing(BLEND_FILE) as path:
                blend.write(path)
        named = dict(zip(outputs, groups, strict=True))
        record = record.with_images(_write_blends(named, members, blend, folder, progress))
        folder.finish(record.details(), failed=_missing_images(members[0]))
        shutil.rmtree(output / _MEMBER_OUTPUTS, ignore_errors=True)
    return EnsembleResult(blend, record.model_copy(update={"finished": True}), fit, outputs)


def report_inputs(
    result: EnsembleResult, inputs: Path | None, progress: Progress
) -> dict[str, Path]:
    """The "before" image of each result in a report: its input if known, else the first member."""
    files = result.first_images
    if inputs:
        others = select_role("input", list_images(inputs))
        found = match_versions(list(files.values()), others, inputs, partial=True)
        return {name: file.path for name, file in zip(files, found, strict=True)}
    recorded = {name: Path(image.input) for name, image in result.record.images.items()}
    if all(path.is_file() for path in recorded.values()):
        return recorded
    progress.notice("the report shows the first member as the input; name the inputs with --inputs")
    return {name: file.path for name, file in files.items()}


def _write_blends(
    groups: dict[str, Group],
    members: Sequence[Member],
    blend: Blend,
    folder: OutputFolder,
    progress: Progress,
) -> dict[str, ImageRecord]:
    def write(name: str) -> tuple[str, ImageRecord]:
        group = groups[name]
        images = list(map_ahead(ImageFile.read, group))
        started = time.perf_counter()
        weights = blend.matrix_at(size_of(images[0]))[blend.used]
        blended = blend_images(images, weights, blend.wavelet)
        seconds = time.perf_counter() - started
        del images
        with folder.writing(name) as path:
            write_image(path, blended, group[0].header().profile)
        return name, _image_record(members, group, seconds)

    with closing(map_ahead(write, groups, min(core_count(), 2))) as written:
        return dict(progress.track("blending", written, len(groups)))


def _missing_images(member: Member) -> list[str]:
    """The images that a member's run failed to make, or that were removed since."""
    found = member.results.status if member.results else None
    paths = [*found.removed, *found.failed] if found else []
    return [path.relative_to(member.location).with_suffix(".png").as_posix() for path in paths]


def _run_record(blend: Blend, members: Sequence[Member], settings: dict[str, Any]) -> RunRecord:
    """The ensemble's record, made from those of its `members` that have a weight above 0."""
    records = [member.record for member in members]
    parts = [member.results.provenance if member.results else Provenance() for member in members]
    parts.append(mixed_data(member.trained_on for member in members))
    # The device is unknown if any member's is. Otherwise it is a GPU if any member ran on one.
    known = [record for record in records if record and record.device]
    lead = max(known, key=lambda record: record.device != "cpu") if known == records else None
    nested = (r and r.model_copy(update={"files": {}, "images": {}}) for r in records)
    identity = [[r and r.weights_sha256 for r in records], blend.matrix[blend.used].tolist()]
    return RunRecord(
        **Provenance.of([*parts, Provenance(extra_data=blend.extra_data)]).document(),
        command="ensemble",
        settings=settings | {"blend": blend.document()},
        weights=" + ".join(member.name for member in members),
        weights_sha256=text_hash(json.dumps(identity)),
        members=tuple(next(nested) if is_used else None for is_used in blend.used),
        candle_version=__version__,
        device=lead.device if lead else None,
        device_name=lead.device_name if lead else "",
    )


def _image_record(
    members: Sequence[Member], group: Sequence[ImageFile], seconds: float
) -> ImageRecord:
    """One blended image's record. Its time is that of the members plus `seconds` of blending."""
    parts = [member.record_of(p) for member, p in zip(members, group, strict=True)]
    times = [part.seconds for part in parts]
    known = next((part for part in parts if part.input), ImageRecord())
    return ImageRecord(
        seconds=None if None in times else seconds + sum(filter(None, times)),
        input=known.input,
        source=known.source,
        mode="ensemble",
    )
