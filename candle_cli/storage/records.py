"""Where weights and results came from. Packaging reads these, so they never import torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat

from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.settings import Settings
from candle_cli.storage.folder_record import RUN_RECORD, FolderRecord, Inspection, inspect_folder


class Provenance(Settings):
    """What the challenge asks an entrant to declare."""

    extra_data: bool | None = None
    """None when it is not known."""
    used_test_inputs: bool = False

    @classmethod
    def of(cls, parts: Iterable["Provenance"]) -> "Provenance":
        """What holds for something made from all of `parts`."""
        parts = list(parts)
        extra = {part.extra_data for part in parts}
        return Provenance(
            extra_data=True if True in extra else None if None in extra else False,
            used_test_inputs=any(part.used_test_inputs for part in parts),
        )


class TrainingRecord(Provenance):
    recipe: dict[str, Any] = Field(default_factory=dict)
    data: tuple[str, ...] = ()
    steps: int = 0
    samples: int = 0
    earlier_samples: int = 0
    """What the weights that training started from had seen."""
    validation: dict[str, float | None] = Field(default_factory=dict)
    device_name: str = ""
    devices: int | None = None
    precision: str = ""
    hours: float | None = None
    trained_on: tuple[str, ...] = ()
    """Short fingerprints of the truths that these weights, or their starting point, have seen."""
    started_from: "TrainingRecord | None" = None
    """The record of the weights that training started from."""


class ImageRecord(Settings):
    seconds: NonNegativeFloat | None = None
    """Computing alone, without reading or writing files."""
    input: str = ""
    """The input's absolute path."""
    source: str = ""
    """The input's SHA-256. In version 1, its size and modification time."""
    mode: str = ""
    tile: int | None = None
    notes: tuple[str, ...] = ()

    @property
    def input_sha256(self) -> str | None:
        return self.source if self.input else None


class RunRecord(FolderRecord, Provenance):
    """The record of a folder of results: all that is needed to declare it, and to remake it."""

    weights: str
    """The file's name, or the names of an ensemble's members."""
    weights_sha256: str
    weights_path: str | None = None
    code: tuple[str, ...] = ()
    encoder_weights: str | None = None
    depth_model: str | None = None
    maps: str | None = None
    sources: dict[str, str] = Field(default_factory=dict)
    """The hashes of the code, encoder and depth model, where they are not the checkpoint's own."""
    compiled: bool = False
    members: tuple["RunRecord | None", ...] = ()
    """An ensemble's, in the blend's order and without their files. None where there is no record
    that vouches for the member, and for a member of weight 0."""
    candle_version: str = ""
    device: str | None
    """cpu, cuda or mps; None when an ensemble's members left no record."""
    device_name: str = ""
    seconds_per_image: NonNegativeFloat | None = None
    images: dict[str, ImageRecord] = Field(default_factory=dict)

    @classmethod
    def of_folder(cls, record: FolderRecord, folder: Path) -> "RunRecord | None":
        """None if the folder holds something other than results."""
        if record.command not in ("infer", "ensemble"):
            return None
        return cls.parse(record.model_dump(), folder / RUN_RECORD)

    @staticmethod
    def beside(folder: Path) -> "RunRecord | None":
        """The record as it is written. `read_results` also checks it against the files."""
        record = FolderRecord.beside(folder)
        return RunRecord.of_folder(record, folder) if record else None

    def details(self) -> dict[str, Any]:
        """The keys that a plain folder record lacks."""
        return self.model_dump(exclude=set(FolderRecord.model_fields))

    def with_images(self, images: Mapping[str, ImageRecord]) -> "RunRecord":
        times = [image.seconds for image in images.values() if image.seconds is not None]
        mean = sum(times) / len(times) if times and len(times) == len(images) else None
        return self.model_copy(
            update={"images": dict(sorted(images.items())), "seconds_per_image": mean}
        )


@dataclass(frozen=True)
class Results:
    """What the records say about some images."""

    inspection: Inspection
    runs: tuple[RunRecord, ...]
    """Every record of results that lies with them."""
    record: RunRecord | None
    """The run that made every one of them, if there is such a run."""
    images: dict[Path, ImageRecord]
    """By path. Empty without `record`."""
    provenance: Provenance
    """Extra data and test inputs count even where a record covers only some of the images."""


def read_results(folder: Path, files: Sequence[Path], progress: Progress = SILENT) -> Results:
    """Like `inspect_folder`, for a folder that `infer` or `ensemble` may have written."""
    inspection = inspect_folder(folder, files, progress)
    runs = {
        place: run
        for place, record in inspection.records.items()
        if (run := RunRecord.of_folder(record, place))
    }
    if len(runs) == 1 and not (inspection.changed or inspection.added):
        ((place, run),) = runs.items()
        names = inspection.names.get(place, {})
        if all(names.get(file) in run.images for file in files):
            images = {file: run.images[names[file]] for file in files}
            return Results(inspection, (run,), run, images, Provenance.of([run]))
    provenance = Provenance.of([Provenance(), *runs.values()])
    return Results(inspection, tuple(runs.values()), None, {}, provenance)
