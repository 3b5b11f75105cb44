"""Where weights and results came from. Packaging reads these, so they never import torch."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeFloat

from candle_cli.runtime.folder_record import RUN_RECORD
from candle_cli.runtime.schema import Settings, Stored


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


class ImageRecord(Settings):
    seconds: NonNegativeFloat | None = None
    """Computing alone, without reading or writing files."""
    source: str = ""
    """The input's size and modification time, which tell whether it has changed."""
    mode: str = ""
    tile: int | None = None
    notes: tuple[str, ...] = ()


class RunRecord(Stored, Provenance):
    """`candle-run.json`, beside a folder of results."""

    weights: str
    weights_sha256: str
    settings: dict[str, Any]
    device: str | None
    """cpu, cuda or mps; None when an ensemble's members left no record."""
    device_name: str = ""
    seconds_per_image: NonNegativeFloat | None = None
    images: dict[str, ImageRecord] = Field(default_factory=dict)

    @classmethod
    def beside(cls, folder: Path) -> "RunRecord | None":
        path = folder / RUN_RECORD
        return cls.read(path) if path.is_file() else None

    def with_images(self, images: dict[str, ImageRecord]) -> "RunRecord":
        times = [image.seconds for image in images.values() if image.seconds is not None]
        mean = sum(times) / len(times) if times and len(times) == len(images) else None
        return self.model_copy(
            update={"images": dict(sorted(images.items())), "seconds_per_image": mean}
        )
