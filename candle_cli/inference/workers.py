"""Restoring many photos at once: reading, the model and writing overlap."""

import os
from collections.abc import Generator, Mapping, Sequence
from queue import SimpleQueue
from threading import Event
from typing import TYPE_CHECKING

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.io import read_header, read_image, write_image
from candle_cli.inference.jobs import Job
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import WriteError
from candle_cli.storage.output_folder import OutputFolder
from candle_cli.storage.records import ImageRecord

if TYPE_CHECKING:
    from candle_cli.inference.pipeline import Pipeline


class Workers:
    """Each thread takes one image from file to file, and borrows a device for the middle part."""

    def __init__(
        self,
        pipelines: Sequence["Pipeline"],
        folder: OutputFolder,
        bit_depth: int,
        hashes: Mapping[Job, str],
        progress: Progress,
    ) -> None:
        self._folder, self._hashes, self._progress = folder, hashes, progress
        self._dtype = np.uint8 if bit_depth == 8 else np.uint16
        self._threads = len(pipelines) + min(max(1, core_count() - 1), 4 * len(pipelines))
        self._idle: SimpleQueue[Pipeline] = SimpleQueue()
        for pipeline in pipelines:
            self._idle.put(pipeline)
        self._cancelled = Event()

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
            return pipeline.run(image, self._dtype, job.map_file, on_tile)
        finally:
            self._idle.put(pipeline)
