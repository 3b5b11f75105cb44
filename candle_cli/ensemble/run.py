"""`candle ensemble`, from members to a folder that can be scored and packaged."""

import hashlib
import shutil
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import TYPE_CHECKING

from candle_cli.data.matching import match_truths, scenes_of
from candle_cli.data.pictures import Picture
from candle_cli.ensemble.blend import BLEND_FILE, Blend, MemberWeights, blend_images
from candle_cli.ensemble.members import Member, ModelOptions, check_sizes, line_up, run_models
from candle_cli.errors import CandleError, counted
from candle_cli.imaging.images import write_image
from candle_cli.runtime.files import make_output_folder
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.records import RUN_RECORD, ImageRecord, Provenance, RunRecord

if TYPE_CHECKING:
    from candle_cli.ensemble.fit import Fit


@dataclass(frozen=True)
class Ensembled:
    blend: Blend
    record: RunRecord
    fit: "Fit | None"


def ensemble(
    names: Sequence[str],
    output: Path,
    *,
    weights: Sequence[float] = (),
    truth: Path | None = None,
    blend_file: Path | None = None,
    options: ModelOptions | None = None,
    progress: Progress = SILENT,
) -> Ensembled:
    """Blend with `weights`, with a saved blend, or with one fitted to `truth`."""
    options = options or ModelOptions()
    members = [Member.open(name, options.inputs) for name in names]
    blend = (
        _saved_blend(blend_file, members)
        if blend_file
        else _blend_of(members, [[w] for w in weights or [1.0] * len(names)])
    )
    first = [group[0] for group in line_up(members)]
    truths = match_truths(first, truth) if truth else []
    check_sizes(list(zip(first, truths, strict=False)))
    make_output_folder(
        output, apart_from=[*(member.location for member in members), *([truth] if truth else [])]
    )

    scratch = output / ".members"
    members = run_models(members, scratch, options, progress)
    groups, fit = line_up(members), None
    if truth:
        from candle_cli.ensemble.fit import fit_blend  # SciPy is slow to import.

        fit = fit_blend(groups, truths, scenes_of(first, truths), progress)
        blend = _blend_of(members, fit.weights.round(6).tolist())
        blend.write(output / BLEND_FILE)
    record = _write_blends(groups, members, blend, output, progress)
    shutil.rmtree(scratch, ignore_errors=True)
    return Ensembled(blend, record, fit)


def _blend_of(members: Sequence[Member], weights: Sequence[Sequence[float]]) -> Blend:
    entries = [
        {"name": member.name, "weights_sha256": member.weights_sha256, "weights": shares}
        for member, shares in zip(members, weights, strict=True)
    ]
    return Blend.parse({"members": entries}, "--weight")


def _saved_blend(path: Path, members: Sequence[Member]) -> Blend:
    """Folders are named differently for validation and test, so members go by their order."""
    blend = Blend.read(path)
    order = ", ".join(saved.name for saved in blend.members)
    if len(blend.members) != len(members):
        raise CandleError(f"{path} is for {counted(len(blend.members), 'member')}: {order}")
    saved, given = ([_marks(member) for member in side] for side in (blend.members, members))
    for before, now in zip(zip(*saved, strict=True), zip(*given, strict=True), strict=True):
        if before != now and sorted(before) == sorted(now):
            raise CandleError(f"the members are in another order than in {path}: {order}")
    return blend


def _marks(member: Member | MemberWeights) -> tuple[str, str]:
    return member.weights_sha256 or "", PurePath(member.name).name


def _write_blends(
    groups: Sequence[Sequence[Picture]],
    members: Sequence[Member],
    blend: Blend,
    output: Path,
    progress: Progress,
) -> RunRecord:
    def write(group: Sequence[Picture]) -> tuple[str, ImageRecord]:
        name = group[0].name.with_suffix(".png").as_posix()
        images = list(map_ahead(Picture.read, group))
        started = time.perf_counter()
        blended = blend_images(images, blend.matrix, blend.wavelet)
        times = [time.perf_counter() - started, *map(_seconds, members, group)]
        del images
        write_image(output / name, blended, group[0].header().profile)
        return name, ImageRecord(
            seconds=None if None in times else sum(filter(None, times)), mode="ensemble"
        )

    records = [member.record for member in members]
    devices = {record.device if record else None for record in records}
    record = RunRecord(
        **Provenance.of(record or Provenance() for record in records).document(),
        weights=" + ".join(member.name for member in members),
        weights_sha256=hashlib.sha256(blend.model_dump_json().encode()).hexdigest(),
        settings={"blend": blend.document()},
        # One member on a GPU makes it a GPU entry.
        device=None
        if None in devices
        else max(filter(None, devices), key=lambda name: name != "cpu"),
    )
    record.write(output / RUN_RECORD)  # An earlier run's record must not vouch for these images.
    workers = min(core_count(), 2) if blend.matrix.shape[1] == 1 else 1
    record = record.with_images(
        dict(progress.track("blending", map_ahead(write, groups, workers), len(groups)))
    )
    record.write(output / RUN_RECORD)
    return record


def _seconds(member: Member, picture: Picture) -> float | None:
    image = member.record.images.get(picture.name.as_posix()) if member.record else None
    return image.seconds if image else None
