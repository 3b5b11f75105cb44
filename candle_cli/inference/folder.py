"""Many photos: reading, the model and writing overlap, and a second run resumes the first."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Literal

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.images import Image, read_header, read_image, write_image
from candle_cli.inference.jobs import Job, with_maps
from candle_cli.inference.loading import Weights
from candle_cli.inference.pipeline import Pipeline
from candle_cli.inference.settings import InferenceSettings
from candle_cli.runtime.devices import choose_devices, device_name
from candle_cli.runtime.files import WriteError, file_stamp, make_output_folder
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.records import RUN_RECORD, ImageRecord, RunRecord

_RECORD_SECONDS = 1.0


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


@dataclass
class FolderResult:
    record: RunRecord
    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    """Each input that could not be done, and why."""


def run_jobs(
    jobs: Sequence[Job],
    output: Path,
    weights: Weights,
    options: FolderOptions,
    progress: Progress = SILENT,
) -> FolderResult:
    has_maps = options.maps is not None and weights.geometry != "none"
    if options.maps and has_maps:
        jobs = with_maps(jobs, options.maps)
    make_output_folder(output)
    devices = choose_devices(options.device, options.devices)
    pipelines = [
        weights.pipeline(options.settings, device, has_maps=has_maps, compiled=options.compiled)
        for device in devices
    ]
    record = RunRecord(
        **weights.provenance.document(),
        weights=weights.path.name,
        weights_sha256=weights.sha256,
        settings=pipelines[0].settings.document()
        | {"format": options.format, "bit_depth": options.bit_depth},
        device=devices[0].type,
        device_name=device_name(devices[0]),
    )
    images = {} if options.overwrite else _finished_images(output, record, progress)
    done = {
        job.name for job in jobs if job.name in images and images[job.name].source == _stamp(job)
    }
    result = FolderResult(record, skipped=sorted(done))
    pending = [job for job in jobs if job.name not in done]
    for job in pending:
        images.pop(job.name, None)
    _Runner(pipelines, output, options.bit_depth, progress).run(pending, images, result)
    return result


def _stamp(job: Job) -> str:
    return " ".join(
        file_stamp(path) for path in (job.source, job.map_file) if path and path.exists()
    )


def _finished_images(output: Path, record: RunRecord, progress: Progress) -> dict[str, ImageRecord]:
    try:
        earlier = RunRecord.beside(output)
    except CandleError as error:
        raise CandleError(f"{error}. To start again, add --overwrite") from error
    if earlier is None:
        return {}
    if any(
        getattr(earlier, key) != getattr(record, key)
        for key in ("weights_sha256", "settings", "device")
    ):
        progress.notice(
            f"{output} was made with other weights, settings or device; redoing its images"
        )
        return {}
    return {name: image for name, image in earlier.images.items() if (output / name).is_file()}


class _Runner:
    """Each thread takes one image from file to file, and borrows a device for the middle part."""

    def __init__(
        self, pipelines: Sequence[Pipeline], output: Path, bit_depth: int, progress: Progress
    ) -> None:
        self.output, self.progress = output, progress
        self.dtype = np.uint8 if bit_depth == 8 else np.uint16
        self.threads = len(pipelines) + min(max(1, core_count() - 1), 4 * len(pipelines))
        self.idle: SimpleQueue[Pipeline] = SimpleQueue()
        for pipeline in pipelines:
            self.idle.put(pipeline)
        self.cancelled = Event()

    def run(
        self, jobs: Sequence[Job], images: dict[str, ImageRecord], result: FolderResult
    ) -> None:
        def save_record() -> float:
            result.record = result.record.with_images(images)
            result.record.write(self.output / RUN_RECORD)
            return time.monotonic()

        saved_at = save_record()
        with closing(map_ahead(self._process, jobs, self.threads, self.cancelled.set)) as outcomes:
            try:
                for outcome, job in zip(
                    self.progress.track("restoring", outcomes, len(jobs)), jobs, strict=True
                ):
                    if isinstance(outcome, CandleError):
                        result.failed[str(job.source)] = str(outcome)
                        continue
                    images[job.name] = outcome
                    result.written.append(job.name)
                    for note in outcome.notes:
                        self.progress.notice(f"{job.source}: {note}")
                    if time.monotonic() - saved_at > _RECORD_SECONDS:
                        saved_at = save_record()
            finally:
                save_record()

    def _process(self, job: Job) -> ImageRecord | CandleError:
        try:
            stamp, header = _stamp(job), read_header(job.source)
            image, record = self._restore(job)
            write_image(self.output / job.name, image, header.profile)
        except WriteError:
            raise  # A full disk would fail every other image too.
        except CandleError as error:
            return error if str(job.source) in str(error) else CandleError(f"{job.source}: {error}")
        lost = ("its alpha channel is not in the result",) if header.has_alpha else ()
        return record.model_copy(update={"source": stamp, "notes": record.notes + lost})

    def _restore(self, job: Job) -> tuple[Image, ImageRecord]:
        def on_tile(done: int, total: int) -> None:
            if self.cancelled.is_set():
                raise InterruptedError
            self.progress.update(f"tiles of {job.name}", done, total)

        image = read_image(job.source)
        pipeline = self.idle.get()
        try:
            return pipeline.run(image, self.dtype, job.map_file, on_tile)
        finally:
            self.idle.put(pipeline)
