"""`candle infer`: restoring many images into a folder of results, which a second run resumes."""

import os
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from threading import Event
from typing import TYPE_CHECKING

from candle_cli.checkpoints.assets import NO_ASSETS, Assets
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.photo import Photo
from candle_cli.imaging.reading import read_photo
from candle_cli.imaging.writing import reduced_to_format, write_image
from candle_cli.inference.jobs import Job, check_output, inherited_by, plan_jobs, with_maps
from candle_cli.inference.photo_files import claim_result, result_dtype
from candle_cli.inference.settings import FileSettings, InferenceSettings
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.user_code import candle_source_hash
from candle_cli.storage.files import WriteError
from candle_cli.storage.output_folder import OutputFolder, lock_folder
from candle_cli.storage.records import ImageRecord, Lineage, RunRecord
from candle_cli.version import __version__

if TYPE_CHECKING:  # torch is imported only once the folder is known to be usable.
    from candle_cli.checkpoints.checkpoint import Checkpoint
    from candle_cli.inference.pipeline import Pipeline


@dataclass(frozen=True)
class FolderOptions:
    settings: InferenceSettings = field(default_factory=InferenceSettings)
    files: FileSettings = field(default_factory=FileSettings)
    device: str = "auto"
    devices: int = 1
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
    *,
    overwrite: bool = False,
) -> FolderResult:
    """Restore images, or folders of them. Single images are added to the same model's results."""
    jobs = plan_jobs(inputs, output, options.files, progress)
    adds = not any(path.is_dir() for path in inputs)
    with lock_folder(
        output, "infer", inputs, overwrite=overwrite, inside_inputs=True, progress=progress
    ) as folder:
        check_output(folder, jobs, keep=folder.files if adds else ())
        from candle_cli.checkpoints.checkpoint import open_checkpoint

        checkpoint = open_checkpoint(weights, options.assets, progress)
        return run_jobs(jobs, folder, checkpoint, options, progress, adds=adds)


def infer_file(
    inputs: Sequence[Path],
    target: Path,
    weights: str | Path | None,
    options: FolderOptions,
    progress: Progress = SILENT,
    *,
    overwrite: bool = False,
) -> FolderResult:
    """Restore one image into the file `target`. Its record is returned, but not stored."""
    with TemporaryDirectory() as scratch:
        job, *others = plan_jobs(inputs, output := Path(scratch), FileSettings(), progress)
        if others:
            raise CandleError(
                f"{target} is one file, and there are {len(others) + 1} inputs; name a folder"
            )
        claimed = claim_result(target, [job.source], options.files, overwrite=overwrite)
        from candle_cli.checkpoints.checkpoint import open_checkpoint

        checkpoint = open_checkpoint(weights, options.assets, progress)
        name = Path(job.name).with_suffix(target.suffix).as_posix()  # Maps are found by this name.
        with lock_folder(output, "infer", inputs, inside_inputs=True) as folder:
            result = run_jobs([replace(job, name=name)], folder, checkpoint, options, progress)
        if not result.written:
            return result
        claimed.write((output / name).read_bytes())
    record = result.record.with_images({target.name: result.record.images[name]})
    return replace(result, record=record, written=[target.name])


def run_jobs(
    jobs: Sequence[Job],
    folder: OutputFolder,
    checkpoint: "Checkpoint",
    options: FolderOptions,
    progress: Progress = SILENT,
    *,
    adds: bool = False,
) -> FolderResult:
    """Restore each job that has no up-to-date result in `folder`."""
    from candle_cli.inference.pipeline import Pipeline
    from candle_cli.runtime.devices import choose_devices

    maps = options.maps if checkpoint.geometry != "none" else None
    jobs = with_maps(jobs, maps) if maps else jobs
    models = (
        checkpoint.build(device, has_maps=bool(maps), compiled=options.compiled)
        for device in choose_devices(options.device, options.devices)
    )
    pipelines = [Pipeline(model, options.settings) for model in models]
    record = _run_record(checkpoint, pipelines[0], options, maps, inherited_by(jobs))
    todo = set(
        folder.begin(
            record.settings,
            {job.name: job.content for job in jobs},
            adds=adds,
            protected=[path for job in jobs for path in (job.source, job.map_file) if path],
            details=record.details(),
        )
    )

    pending = [job for job in jobs if job.name in todo]
    failed: dict[str, str] = {}
    with closing(_Workers(pipelines, checkpoint, folder, options, progress).run(pending)) as errors:
        tracked = progress.track("restoring", errors, len(pending))
        for error, job in zip(tracked, pending, strict=True):
            failed |= {job.name: error} if error else {}

    images = {name: ImageRecord(**file.details) for name, file in folder.files.items()}
    record = record.with_images(images)
    folder.finish(record.details(), failed=failed, why=name_some(failed.values(), 2))
    return FolderResult(
        record,
        written=[job.name for job in pending if job.name not in failed],
        skipped=sorted(job.name for job in jobs if job.name not in todo),
        failed={str(job.source): failed[job.name] for job in pending if job.name in failed},
    )


def _run_record(
    checkpoint: "Checkpoint",
    pipeline: "Pipeline",
    options: FolderOptions,
    maps: Path | None,
    inherited: Sequence[Lineage],
) -> RunRecord:
    from candle_cli.checkpoints.identity import recipe_as_trained, training_run
    from candle_cli.runtime.devices import device_name

    return RunRecord(
        **Lineage.of([checkpoint.training, *inherited]).with_overridden().document(),
        command="infer",
        settings=pipeline.settings.document() | options.files.document(),
        weights=checkpoint.path.name,
        weights_sha256=checkpoint.sha256,
        weights_path=os.path.abspath(checkpoint.path),
        training_run=training_run(checkpoint),
        recipe=recipe_as_trained(checkpoint),
        code=tuple(_absolute(name) or name for name in checkpoint.code),
        encoder_weights=_absolute(options.assets.encoder_weights),
        depth_model=_absolute(options.assets.depth_model),
        maps=_absolute(maps),
        sources=checkpoint.sources | {"candle": candle_source_hash()},
        compiled=options.compiled,
        candle_version=__version__,
        device=pipeline.model.device.type,
        device_name=device_name(pipeline.model.device),
    ).with_fingerprint()


def _absolute(name: str | Path | None) -> str | None:
    """Make a path absolute. A module's or a hub model's name stays as it is."""
    if name is None:
        return None
    return os.path.abspath(name) if os.path.exists(name) else str(name)


class _Workers:
    """Threads that each read, restore and write an image, so that file I/O overlaps the model."""

    def __init__(
        self,
        pipelines: Sequence["Pipeline"],
        checkpoint: "Checkpoint",
        folder: OutputFolder,
        options: FolderOptions,
        progress: Progress,
    ) -> None:
        self._checkpoint, self._folder, self._progress = checkpoint, folder, progress
        self._files = options.files
        self._threads = len(pipelines) + min(max(1, core_count() - 1), 4 * len(pipelines))
        self._idle: SimpleQueue[Pipeline] = SimpleQueue()
        for pipeline in pipelines:
            self._idle.put(pipeline)
        self._cancelled = Event()
        # A first pass starts CUDA or compiles the network, which is not part of an image's time.
        self._cold = {p for p in pipelines if options.compiled or p.model.device.type != "cpu"}

    def run(self, jobs: Sequence[Job]) -> Generator[str | None, None, None]:
        """For each job, in order, why it failed, or None."""
        return map_ahead(self._process, jobs, self._threads, self._cancelled.set)

    def _process(self, job: Job) -> str | None:
        try:
            photo, made = self._restore(job)
            photo = reduced_to_format(photo, Path(job.name).suffix)
            made = job.made_from.model_copy(
                update=made.model_dump(exclude_unset=True)
                | {
                    "seconds": (made.seconds or 0) + (job.made_from.seconds or 0),
                    "data_files": job.made_from.data_files | made.data_files,
                    "notes": made.notes + photo.notes,
                }
            )
            with self._folder.writing(job.name, made.model_dump()) as path:
                write_image(path, photo, self._files.quality)
        except WriteError:
            raise  # A full disk would fail every other image too.
        except CandleError as error:
            return str(error) if str(job.source) in str(error) else f"{job.source}: {error}"
        except MemoryError:
            return f"{job.source}: out of memory; free some, or use a smaller image"
        for note in made.notes:
            self._progress.notice(f"{job.source}: {note}")
        return None

    def _restore(self, job: Job) -> tuple[Photo, ImageRecord]:
        def on_tile(done: int, total: int) -> None:
            if self._cancelled.is_set():
                raise InterruptedError
            self._progress.update(f"tiles of {job.name}", done, total)

        photo = read_photo(job.source)
        dtype = result_dtype(job.name, self._files, is_input_deep=photo.pixels.itemsize > 1)
        pipeline = self._idle.get()
        try:
            if pipeline in self._cold:
                self._cold.remove(pipeline)
                pipeline.run(photo, dtype, job.map_file, on_tile)
            result, made = pipeline.run(photo, dtype, job.map_file, on_tile)
            return result, made.model_copy(update={"data_files": self._checkpoint.data_files()})
        finally:
            self._idle.put(pipeline)
