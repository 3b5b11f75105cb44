"""`candle ensemble`: blend the members into a folder that can be scored and packaged."""

import hashlib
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
from candle_cli.data.results import match_ground_truth, match_versions, scenes_of, select_role
from candle_cli.ensemble.blend import BLEND_FILE, Blend, blend_images
from candle_cli.ensemble.members import (
    Member,
    ModelOptions,
    blend_of,
    check_sizes,
    line_up,
    note_other_inputs,
    run_models,
    saved_blend,
)
from candle_cli.imaging.arrays import size_of
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.imaging.io import write_image
from candle_cli.inference.folder import FolderOptions
from candle_cli.inference.jobs import is_part_of_data_set
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import real_path
from candle_cli.storage.output_folder import OutputFolder, lock_folder
from candle_cli.storage.records import ImageRecord, Provenance, RunRecord, verify_folder
from candle_cli.version import __version__

if TYPE_CHECKING:
    from candle_cli.ensemble.fit import Fit

_SCRATCH = ".members"
"""Where the models' outputs wait to be blended. An interrupted run finds them there."""

Group = Sequence[ImageFile]
"""Each member's picture of one image."""


@dataclass(frozen=True)
class Ensembled:
    blend: Blend
    record: RunRecord
    fit: "Fit | None"
    first_pictures: dict[str, ImageFile]
    """For each result, the first member's picture, or its input if it is a model."""


def ensemble(
    names: Sequence[str],
    output: Path,
    *,
    weights: Sequence[float] = (),
    gt: Path | None = None,
    blend_file: Path | None = None,
    options: ModelOptions | None = None,
    overwrite: bool = False,
    progress: Progress = SILENT,
) -> Ensembled:
    """Blend with `weights`, with a saved blend, or with one fitted to `truth`."""
    options = options or ModelOptions()
    if blend_file:
        blend = saved_blend(blend_file, names, progress)
    else:
        blend = blend_of(names, [[weight] for weight in weights or [1.0] * len(names)])
    members = [Member.open(name, options.inputs, progress) for name in compress(names, blend.used)]
    has_models = any(member.weights for member in members)
    if not has_models and options.running != FolderOptions():
        progress.notice("no member is a model, so the options for running one have no effect")
    first = [group[0] for group in line_up(members, progress)]
    gts = match_ground_truth(first, gt, progress=progress) if gt else []
    check_sizes(list(zip(first, gts, strict=False)))
    if gt:
        verify_folder(gt, [picture.path for picture in gts], progress)

    outputs = {picture.name.with_suffix(".png").as_posix(): picture for picture in first}
    planned = [*outputs, *([BLEND_FILE] if gt else [])]
    given = [*map(Path, names), options.inputs, options.running.maps, gt, blend_file]
    inputs = [path for path in given if path and path.exists()]
    with lock_folder(output, "ensemble", inputs, overwrite=overwrite, progress=progress) as folder:
        if folder.earlier and folder.earlier.command == "ensemble":
            folder.adopt([BLEND_FILE])  # Version 1 did not record it.
        is_own = blend_file and real_path(blend_file) == real_path(output / BLEND_FILE)
        keep = [BLEND_FILE] if is_own else []
        protected = [
            *(picture.path for member in members for picture in member.pictures),
            *(picture.path for picture in gts),
            *(
                output / name
                for name, picture in outputs.items()
                if name not in folder.files
                and (output / name).exists()
                and is_part_of_data_set(output / name, picture.path)
            ),
        ]
        folder.check(planned, keep=keep, protected=protected)

        members = run_models(members, output / _SCRATCH, options.running, progress)
        groups: Sequence[Group] = line_up(members)
        note_other_inputs(members, groups, progress)
        fit = None
        if gt:
            from candle_cli.ensemble.fit import fit_blend  # SciPy is slow to import.

            fit = fit_blend(groups, gts, scenes_of(first, gts), progress)
            shares = fit.weights.round(6).tolist()
            blend = blend_of(names, shares, size=fit.size, extra_data=is_synthetic(gt))
            members = list(compress(members, blend.used))
            groups = [list(compress(group, blend.used)) for group in groups]

        settings = options.running.settings.document() if has_models else {}
        record = run_record(blend, members, settings)
        folder.begin(
            record.settings, planned, keep=keep, protected=protected, details=record.details()
        )
        if gt:
            with folder.writing(BLEND_FILE) as path:
                blend.write(path)
        named = dict(zip(outputs, groups, strict=True))
        record = record.with_images(_write_blends(named, members, blend, folder, progress))
        folder.finish(record.details(), failed=lacking_images(members[0]))
        shutil.rmtree(output / _SCRATCH, ignore_errors=True)
    return Ensembled(blend, record.model_copy(update={"finished": True}), fit, outputs)


def inputs_of(result: Ensembled, inputs: Path | None, progress: Progress) -> dict[str, Path]:
    """What to show before each result: its input if that is known, or else the first member."""
    pictures = result.first_pictures
    if inputs:
        others = select_role("input", list_images(inputs))
        found = match_versions(list(pictures.values()), others, inputs, partial=True)
        return {name: picture.path for name, picture in zip(pictures, found, strict=True)}
    recorded = {name: Path(image.input) for name, image in result.record.images.items()}
    if all(path.is_file() for path in recorded.values()):
        return recorded
    progress.notice("the report shows the first member as the input; name the inputs with --inputs")
    return {name: picture.path for name, picture in pictures.items()}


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
        return name, image_record(members, group, seconds)

    with closing(map_ahead(write, groups, min(core_count(), 2))) as written:
        return dict(progress.track("blending", written, len(groups)))


def lacking_images(member: Member) -> list[str]:
    """The images that its record promises and the member lacks."""
    found = member.results.status if member.results else None
    paths = [*found.removed, *found.failed] if found else []
    return [path.relative_to(member.location).with_suffix(".png").as_posix() for path in paths]


def run_record(blend: Blend, members: Sequence[Member], settings: dict[str, Any]) -> RunRecord:
    """`members` are those that have a weight."""
    records = [member.record for member in members]
    parts = [member.results.provenance if member.results else Provenance() for member in members]
    # One member on a GPU makes it a GPU entry. One on an unknown device makes it unknown.
    known = [record for record in records if record and record.device]
    lead = max(known, key=lambda record: record.device != "cpu") if known == records else None
    nested = (r and r.model_copy(update={"files": {}, "images": {}}) for r in records)
    identity = [[r and r.weights_sha256 for r in records], blend.matrix[blend.used].tolist()]
    return RunRecord(
        **Provenance.of([*parts, Provenance(extra_data=blend.extra_data)]).document(),
        command="ensemble",
        settings=settings | {"blend": blend.document()},
        weights=" + ".join(member.name for member in members),
        weights_sha256=hashlib.sha256(json.dumps(identity).encode()).hexdigest(),
        members=tuple(next(nested) if is_used else None for is_used in blend.used),
        candle_version=__version__,
        device=lead.device if lead else None,
        device_name=lead.device_name if lead else "",
    )


def image_record(
    members: Sequence[Member], group: Sequence[ImageFile], seconds: float
) -> ImageRecord:
    """`seconds` is the time of the blending alone."""
    parts = [member.record_of(p) for member, p in zip(members, group, strict=True)]
    times = [part.seconds for part in parts]
    known = next((part for part in parts if part.input), ImageRecord())
    return ImageRecord(
        seconds=None if None in times else seconds + sum(filter(None, times)),
        input=known.input,
        source=known.source,
        mode="ensemble",
    )
