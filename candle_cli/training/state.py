"""Resume state: one file that holds all that a run needs to go on exactly."""

import io
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any

import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.settings import check_format
from candle_cli.storage.files import write_bytes
from candle_cli.storage.records import Provenance
from candle_cli.storage.weight_files import read_weights
from candle_cli.training.history import Row
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_keys import with_references
from candle_cli.training.training_data import TrainingData

STATE_FILE = "state.pt"
FORMAT_VERSION = 2
# These change how a run is watched or fitted into memory, and not what it learns.
_FREE_TO_CHANGE = re.compile(
    r"name|validate_every|log_every|precision|metrics|model\.encoder\.file|model\.depth\.model"
    r"|stages\.\d+\.(accumulate|micro_batch|checkpoint_activations)"
)


@dataclass
class RunState:
    recipe: dict[str, Any]
    pair_counts: list[int]
    inherited: dict[str, Any]
    """The training record of the weights that the run started from."""
    data_names: list[str] = field(default_factory=list)
    fingerprint: str | None = None
    """Of the training and validation files. Version 1 had none."""
    provenance: dict[str, Any] = field(default_factory=lambda: {"extra_data": False})
    """Of all that has been trained on so far."""
    step: int = 0
    samples: int = 0
    skipped: int = 0
    seconds: float | None = 0.0
    history: list[Row] = field(default_factory=list)
    starting_scores: dict[str, float] = field(default_factory=dict)

    def write(self, path: Path, training: dict[str, Any]) -> None:
        # Through memory: torch.save reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save(
            {"format_version": FORMAT_VERSION, "run": asdict(self), "learner": training}, buffer
        )
        write_bytes(path, buffer.getbuffer())

    @classmethod
    def read(cls, folder: Path) -> tuple["RunState", dict[str, Any]]:
        """The state, and that of the `TrainingStep`."""
        saved = read_weights(folder / STATE_FILE)
        check_format(saved.get("format_version"), FORMAT_VERSION, folder / STATE_FILE)
        if saved.keys() != {"format_version", "run", "learner"}:
            raise CandleError(f"{folder / STATE_FILE} is not candle's resume state")
        state = cls(**saved["run"])
        if saved["format_version"] == 1:
            state._migrate(folder / "last.safetensors")
        return state, saved["learner"]

    def _migrate(self, last: Path) -> None:
        self.seconds = None
        for stage in self.recipe["stages"]:
            # These were the defaults, where the planner now chooses.
            stage["accumulate"] = stage["accumulate"] if stage["accumulate"] > 1 else None
            stage["checkpoint_activations"] = stage["checkpoint_activations"] or None
        if last.is_file():
            record = Checkpoint.read(last).training
            self.data_names, self.provenance = list(record.data), Provenance.of([record]).document()
        if len(self.data_names) > 1 and not self.starting_scores:
            # It pooled its data sets, so its scores cannot compete with the first set's.
            scores = ("psnr", "ssim", "colour", "count")
            self.history = [
                {f"pooled/{key}" if key in scores else key: value for key, value in row.items()}
                for row in self.history
            ]

    def check_recipe(self, recipe: Recipe) -> None:
        # Parsed again, so that settings added since then take their defaults on both sides.
        old, new = (
            with_references(each.document(), lambda name: PureWindowsPath(name).name)
            for each in (Recipe.parse(self.recipe, STATE_FILE), recipe)
        )
        if changed := _differences(old, new):
            raise _cannot_resume(", ".join(changed[:3]))
        self.recipe = recipe.document()

    def check_data(self, data: TrainingData, progress: Progress) -> None:
        if self.fingerprint is None and data.counts != self.pair_counts:
            # The release that began it may have paired or split these folders in another way.
            if list(data.names) != self.data_names:
                raise _cannot_resume(f"the number of pairs (it was {self.pair_counts})")
            progress.notice(
                f"this run began with {sum(self.pair_counts)} pairs, and goes on with "
                f"{sum(data.counts)}, for the same number of steps"
            )
        elif self.fingerprint not in (None, data.fingerprint):
            raise _cannot_resume(f"the data (it was {', '.join(self.data_names)})")

    def take(self, data: TrainingData) -> None:
        """Record what is trained on from here."""
        self.data_names, self.fingerprint = list(data.names), data.fingerprint
        self.provenance = Provenance.of([Provenance(**self.provenance), data.provenance]).document()


def _cannot_resume(changed: str) -> CandleError:
    return CandleError(
        f"cannot resume, because this has changed: {changed}. Repeat the first command, or start "
        "a new run from its weights with --init"
    )


def _differences(old: Any, new: Any, key: str = "") -> list[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict) and old.keys() == new.keys():
        return [
            found
            for name in old
            for found in _differences(old[name], new[name], f"{key}.{name}".lstrip("."))
        ]
    return [] if old == new or _FREE_TO_CHANGE.fullmatch(key) else [key]
