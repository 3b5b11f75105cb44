"""`candle infer`: restoring many images into a folder of results, which a second run resumes."""

import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from candle_cli.checkpoints.assets import NO_ASSETS, Assets, find_checkpoint
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.io import read_header, read_image, write_image
from candle_cli.inference.advice import advise_on_mode
from candle_cli.inference.jobs import Job, is_part_of_data_set, plan_jobs, with_maps
from candle_cli.inference.settings import InferenceSettings
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.user_code import candle_source_hash
from candle_cli.storage.files import WriteError
from candle_cli.storage.hashing import joined_hashes, json_hash
from candle_cli.storage.migrations import unrecorded_results
from candle_cli.storage.output_folder import OutputFolder, lock_folder
from candle_cli.storage.records import ImageRecord, Provenance, RunRecord
from candle_cli.version import __version__

if TYPE_CHECKING:  # torch is imported only once the folder is known to be usable.
    from candle_cli.checkpoints.checkpoint import Checkpoint
    from candle_cli.inference.pipeline import Pipeline


@dataclass(frozen=True)
class FolderOptions:
    settings: InferenceSettings = field(default_factory=InferenceSettings)
    device: str = "auto"
    devices: int = 1
    format: Literal["png", "jpg", "tiff"] = "png"
    bit_depth: int = 8
    overwrite: bool = False
    maps: Path | None = None
    compiled: bool = False
    assets: Assets = NO_ASSETS


@dataclass
class FolderResult:
    record: RunRecord
    written: list[str]
    skipped: list[str]
    failed: dict[str, str]
    """Each input that could not be done, and why."""


def infer_folder(
    inputs: Sequence[Path],
    output: Path,
    weights: str | Path | None,
    options: FolderOptions,
    progress: Progress = SILENT,
) -> FolderResult:
    """Restore images, or folders of them. Single images are added to the same model's results."""
    jobs = plan_jobs(inputs, output, f".{options.format}", progress)
    with lock_folder(
        output, "infer", inputs, overwrite=options.overwrite, inside_inputs=True, progress=progress
    ) as folder:
        keep_earlier = not any(path.is_dir() for path in inputs)
        return run_jobs(jobs, folder, weights, options, progress, keep_earlier=keep_earlier)


def run_jobs(
    jobs: Sequence[Job],
    folder: OutputFolder,
    weights: str | Path | None,
    options: FolderOptions,
    progress: Progress = SILENT,
    *,
    keep_earlier: bool = False,
) -> FolderResult:
    """Restore each job that has no up-to-date result in `folder`.

    With `keep_earlier`, the same model's results for other inputs stay in the folder.
    """
    names = [job.name for job in jobs]
    protected = _protected_files(jobs, folder)
    if earlier := folder.earlier:
        inputs = {job.name: job.source for job in jobs}
        file = find_checkpoint(weights)
        folder.migrate(lambda: unrecorded_results(folder.path, earlier.model_dump(), inputs, file))
    folder.check(names, keep=folder.files, protected=protected)

    from candle_cli.checkpoints.checkpoint import open_checkpoint

    checkpoint = open_checkpoint(weights, options.assets, progress)
    has_maps = options.maps is not None and checkpoint.geometry != "none"
    if options.maps and has_maps:
        jobs = with_maps(jobs, options.maps)
    elif options.maps:
        progress.notice(f"{checkpoint.path.name} takes no maps, so {options.maps} is not used")
    pipelines, record = _build_pipelines(checkpoint, options, jobs, has_maps=has_maps)

    # A result is up to date if the model, the input and its map all have the same hashes.
    def hash_files(job: Job) -> tuple[str, str]:
        return joined_hashes(job.source), joined_hashes(job.map_file)

    model = _model_hash(record)
    found = progress.track("reading", map_ahead(hash_files, jobs), len(jobs))
    hashes = dict(zip(jobs, found, strict=True))
    sources = {job.name: " ".join(filter(None, (model, *hashes[job]))) for job in jobs}
    is_same = _is_same_model(folder, model)
    if folder.files and folder.earlier and not is_same and not options.overwrite:
        cause = "other weights, settings or device"
        if (folder.earlier.model_extra or {}).get("sources", {}).get(
            "candle"
        ) != candle_source_hash():
            cause = "another version of candle"
        progress.notice(f"{folder.path} was made with {cause}; redoing its images")
    keep = _reusable_results(folder, model) - sources.keys() if keep_earlier else set()
    missing = list(folder.earlier.missing) if folder.earlier and keep_earlier and is_same else []
    todo = set(
        folder.begin(
            record.settings,
            sources,
            keep=keep,
            protected=[*protected, *(job.map_file for job in jobs if job.map_file)],
            details=record.details(),
        )
    )

    pending = [job for job in jobs if job.name in todo]
    written, failed = [], {}
    input_hashes = {job: hashes[job][0] for job in pending}
    workers = _Workers(pipelines, folder, options, input_hashes, progress)
    with closing(workers.run(pending)) as outcomes:
        tracked = progress.track("restoring", outcomes, len(pending))
        for outcome, job in zip(tracked, pending, strict=True):
            if isinstance(outcome, CandleError):
                failed[str(job.source)] = str(outcome)
                missing.append(job.name)
                continue
            written.append(job.name)
            for note in outcome.notes:
                progress.notice(f"{job.source}: {note}")

    if (
        folder.is_staging
        and not is_same
        and folder.earlier
        and folder.earlier.files.keys() & missing
    ):
        raise CandleError(
            f"{name_some(failed.values(), 2)}\nThe earlier results in {folder.path} were kept. "
            "Mend that and repeat the command, which reuses the images that it has finished"
        )
    if options.settings.mode == "auto":
        sizes = [read_header(job.source).size for job in pending if str(job.source) not in failed]
        for advice in advise_on_mode(checkpoint, pipelines[0].working_size, sizes):
            progress.notice(advice)

    images = {n: ImageRecord(**file.details) for n, file in folder.files.items() if file.details}
    record = record.with_images(images)
    finished = folder.finish(record.details(), failed=set(missing))
    record = record.model_copy(update={"finished": True, "inputs": finished.inputs})
    return FolderResult(record, written, sorted(sources.keys() - todo), failed)


def _protected_files(jobs: Sequence[Job], folder: OutputFolder) -> list[Path]:
    """Files that must never be overwritten: the inputs, and any that look like a data set's."""
    others = ((folder.path / job.name, job.source) for job in jobs if job.name not in folder.files)
    return [
        *(job.source for job in jobs),
        *(path for path, source in others if path.exists() and is_part_of_data_set(path, source)),
    ]


def _build_pipelines(
    checkpoint: "Checkpoint", options: FolderOptions, jobs: Sequence[Job], *, has_maps: bool
) -> tuple[list["Pipeline"], RunRecord]:
    """A pipeline for each device, and the record of what they will do."""
    from candle_cli.inference.pipeline import Pipeline
    from candle_cli.runtime.devices import choose_devices, device_name

    devices = choose_devices(options.device, options.devices)
    pipelines = [
        Pipeline(
            checkpoint.build(device, has_maps=has_maps, compiled=options.compiled), options.settings
        )
        for device in devices
    ]
    inherited = {job.provenance for job in jobs if job.provenance}
    return pipelines, RunRecord(
        **Provenance.of([checkpoint.provenance, *inherited]).document(),
        command="infer",
        settings=pipelines[0].settings.document()
        | {"format": options.format, "bit_depth": options.bit_depth},
        weights=checkpoint.path.name,
        weights_sha256=checkpoint.sha256,
        weights_path=os.path.abspath(checkpoint.path),
        code=tuple(_absolute(name) or name for name in checkpoint.code),
        encoder_weights=_absolute(options.assets.encoder_weights),
        depth_model=_absolute(options.assets.depth_model),
        maps=_absolute(options.maps) if has_maps else None,
        sources=checkpoint.sources | {"candle": candle_source_hash()},
        compiled=options.compiled,
        candle_version=__version__,
        device=devices[0].type,
        device_name=device_name(devices[0]),
    )


def _absolute(name: str | Path | None) -> str | None:
    """Make a path absolute. A module's or a hub model's name stays as it is."""
    if name is None:
        return None
    return os.path.abspath(name) if os.path.exists(name) else str(name)


def _model_hash(record: RunRecord) -> str:
    """A hash of everything that affects a result or its provenance, except the input and paths."""
    keys = {"weights_sha256", "sources", "settings", "compiled", "device", "candle_version"}
    parts: dict[str, Any] = record.model_dump(include=keys | set(Provenance.model_fields))
    return json_hash(parts)[:16]


def _is_same_model(folder: OutputFolder, model: str) -> bool:
    earlier = RunRecord.of_folder(folder.earlier, folder.path) if folder.earlier else None
    return bool(earlier and _model_hash(earlier) == model)


def _reusable_results(folder: OutputFolder, model: str) -> set[str]:
    """The results of this model whose inputs are still there."""
    return {
        name
        for name, file in folder.files.items()
        if (file.source or "").startswith(model) and os.path.isfile(file.details["input"])
    }


class _Workers:
    """Threads that each read, restore and write an image, so that file I/O overlaps the model."""

    def __init__(
        self,
        pipelines: Sequence["Pipeline"],
        folder: OutputFolder,
        options: FolderOptions,
        hashes: Mapping[Job, str],
        progress: Progress,
    ) -> None:
        self._folder, self._hashes, self._progress = folder, hashes, progress
        self._dtype = np.uint8 if options.bit_depth == 8 else np.uint16
        self._threads = len(pipelines) + min(max(1, core_count() - 1), 4 * len(pipelines))
        self._idle: SimpleQueue[Pipeline] = SimpleQueue()
        for pipeline in pipelines:
            self._idle.put(pipeline)
        self._cancelled = Event()
        # A first pass starts CUDA or compiles the network, which is not part of an image's time.
        self._cold = {p for p in pipelines if options.compiled or p.model.device.type != "cpu"}

    def run(self, jobs: Sequence[Job]) -> Generator[ImageRecord | CandleError, None, None]:
        """Each job's outcome, in order."""
        return map_ahead(self._process, jobs, self._threads, self._cancelled.set)

    def _process(self, job: Job) -> ImageRecord | CandleError:
        try:
            header = read_header(job.source)
            image, record = self._restore(job)
            lost = ("its alpha channel is not in the result",) if header.has_alpha else ()
            record = record.model_copy(
                update={
                    "seconds": (record.seconds or 0) + job.earlier_seconds,
                    "input": os.path.abspath(job.source),
                    "source": self._hashes[job],
                    "notes": record.notes + lost,
                }
            )
            with self._folder.writing(job.name, record.model_dump()) as path:
                write_image(path, image, header.profile)
        except WriteError:
            raise  # A full disk would fail every other image too.
        except CandleError as error:
            return error if str(job.source) in str(error) else CandleError(f"{job.source}: {error}")
        except MemoryError:
            return CandleError(f"{job.source}: out of memory; free some, or use a smaller image")
        return record

    def _restore(self, job: Job) -> tuple[Image, ImageRecord]:
        def on_tile(done: int, total: int) -> None:
            if self._cancelled.is_set():
                raise InterruptedError
            self._progress.update(f"tiles of {job.name}", done, total)

        image = read_image(job.source)
        pipeline = self._idle.get()
        try:
            if pipeline in self._cold:
                self._cold.remove(pipeline)
                pipeline.run(image, self._dtype, job.map_file, on_tile)
            return pipeline.run(image, self._dtype, job.map_file, on_tile)
        finally:
            self._idle.put(pipeline)
