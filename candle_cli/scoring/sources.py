"""What a comparison is made of: the images to score on, and the sources of results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from candle_cli.data.pairs import Pair
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.photo import Photo
from candle_cli.results import ResultSet
from candle_cli.scoring.named_paths import NamedPath
from candle_cli.storage.records import ImageRecord, Lineage


@dataclass(frozen=True)
class ScoredImages:
    """The images that every source is scored on. All lists in a comparison have their order."""

    names: list[str]
    gts: list[ImageFile]
    scenes: list[str]
    description: str
    """The start of the heading, such as `6 images`."""
    pairs: Sequence[Pair] = ()
    """The pairs, if the images come from a data set."""
    notes: Sequence[str] = ()
    """What must be said with the scores, such as which pairs were left out."""

    @property
    def inputs(self) -> list[ImageFile]:
        return [
            ImageFile(Path(pair.name), pair.input, pair.input.read_bytes) for pair in self.pairs
        ]


@dataclass(frozen=True)
class Source:
    """A folder or zip of results. A `CheckpointSource` makes its results as they are scored."""

    given: NamedPath
    files: list[ImageFile]
    """The file to read for each image."""
    lineage: Lineage = field(default_factory=Lineage)
    weights: str | None = None
    """The checkpoint, if it is known and still there."""
    fingerprints: frozenset[str] = frozenset()
    """Hashes of the weights and of their training run. Sources that share one are one seed."""
    recipe: dict[str, Any] | None = None
    tta: str = "none"
    device_name: str = ""
    recorded_seconds: float | None = None
    """The time for an image that `infer` recorded."""

    # Only a checkpoint has these.
    settings: dict[str, Any] | None = None
    flags: str = ""
    """Those of the settings that differ between the rows."""
    command: str | None = None
    """The `candle infer` command that makes the same results."""

    @classmethod
    def of_results(cls, given: NamedPath, results: ResultSet, files: list[ImageFile]) -> "Source":
        if not (run := results.run):
            return cls(given, files, results.lineage)
        hashes = frozenset({run.weights_sha256, run.training_run} - {""})
        return cls(
            given,
            files,
            results.lineage,
            results.find_weights(),
            hashes,
            run.recipe,
            run.settings.get("tta", "none"),
            run.device_name,
            run.seconds_per_image,
        )

    @classmethod
    def of_inputs(cls, files: list[ImageFile]) -> "Source":
        return cls(NamedPath("inputs, unchanged", ""), files)

    @property
    def label(self) -> str:
        return f"{self.given.label} {self.flags}".rstrip()

    @property
    def is_checkpoint(self) -> bool:
        return self.settings is not None

    def identity(self, index: int) -> object:
        """All that affects one result, apart from the file that is read."""
        return None

    def load(self) -> Callable[[int, Photo], tuple[Photo, ImageRecord]]:
        """A function from an image's index and decoded file to its result, and how it was made."""
        return lambda _, photo: (photo, ImageRecord())
