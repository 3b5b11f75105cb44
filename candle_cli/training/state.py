"""`state.pt`: the one file that holds everything a run needs to resume exactly."""

import io
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.metrics.metric import Metric
from candle_cli.runtime.progress import Progress
from candle_cli.runtime.settings import check_format, differences
from candle_cli.storage.files import write_bytes
from candle_cli.storage.migrations import migrate_run_state
from candle_cli.storage.records import Provenance
from candle_cli.storage.torch_files import read_weights
from candle_cli.training.recipe import Recipe
from candle_cli.training.recipe_io import with_references
from candle_cli.training.training_data import TrainingData

STATE_FILE = "state.pt"
FORMAT_VERSION = 3
# These recipe keys may change on resume. They affect logging, memory or paths, or candle sets them.
_FREE_TO_CHANGE = re.compile(
    r"name|validate_every|log_every|precision|metrics|model\.encoder\.file|model\.depth\.model"
    r"|model\.network\.(main_file|files.*|size_multiple)"
    r"|stages\.\d+\.(accumulate|micro_batch|checkpoint_activations)"
)

HistoryRow = dict[str, Any]
"""One row of metrics.csv."""


@dataclass
class RunState:
    """How far a run has come. The field names are part of the format of `state.pt`."""

    recipe: dict[str, Any]
    pair_counts: list[int]
    inherited: dict[str, Any]
    """The training record of the weights that the run started from."""
    data_names: list[str] = field(default_factory=list)
    fingerprint: str | None = None
    """A hash of the training and validation files. None if the run did not store one."""
    provenance: dict[str, Any] = field(default_factory=lambda: {"extra_data": False})
    """Whether the run has used extra data or test inputs so far."""
    step: int = 0
    samples: int = 0
    skipped: int = 0
    seconds: float | None = 0.0
    history: list[HistoryRow] = field(default_factory=list)
    starting_scores: dict[str, float] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    """The hash of each of the user's files, by its name in the run's latest copy of them."""

    @property
    def validations(self) -> list[HistoryRow]:
        """The rows of the history that have validation scores."""
        return [row for row in self.history if "psnr" in row]

    def best_first(self, metric: Metric) -> list[HistoryRow]:
        """The validations, sorted. The earlier one wins a tie. NaNs come last, latest first."""
        sign = -1 if metric.higher_is_better else 1

        def sort_key(row: HistoryRow) -> tuple[bool, float]:
            value = row.get(metric.name, math.nan)
            return (True, -row["step"]) if math.isnan(value) else (False, sign * value)

        return sorted(self.validations, key=sort_key)

    def write(self, path: Path, trainer_state: dict[str, Any]) -> None:
        # Save to memory first, because torch.save reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        saved = {"format_version": FORMAT_VERSION, "run": asdict(self), "learner": trainer_state}
        torch.save(saved, buffer)
        write_bytes(path, buffer.getbuffer())

    def check_recipe(self, recipe: Recipe) -> None:
        """Refuse to resume with a recipe that would learn something else. Store it otherwise."""
        # The stored recipe is parsed again, so that keys added since then get their defaults.
        # The user's code is compared by file name, since the run may be on another machine.
        old, new = (
            with_references(each.document(), lambda name: PureWindowsPath(name).name)
            for each in (Recipe.parse(self.recipe, STATE_FILE), recipe)
        )
        keys = differences({"old": old, "new": new})
        if changed := [key for key in keys if not _FREE_TO_CHANGE.fullmatch(key)]:
            raise _cannot_resume(", ".join(changed[:3]))
        self.recipe = recipe.document()

    def check_data(self, data: TrainingData, progress: Progress) -> None:
        """Refuse to resume on other data."""
        if self.fingerprint is None and data.counts != self.pair_counts:
            # Without a hash, trust the names. The folders may have been paired in another way.
            if list(data.names) != self.data_names:
                raise _cannot_resume(f"the number of pairs (it was {self.pair_counts})")
            progress.notice(
                f"this run began with {sum(self.pair_counts)} pairs, and goes on with "
                f"{sum(data.counts)}, for the same number of steps"
            )
        elif self.fingerprint not in (None, data.fingerprint):
            raise _cannot_resume(f"the data (it was {', '.join(self.data_names)})")

    def record_data(self, data: TrainingData) -> None:
        """Record the data that the run trains on from this step."""
        self.data_names, self.fingerprint = list(data.names), data.fingerprint
        self.provenance = Provenance.of([Provenance(**self.provenance), data.provenance]).document()


class SavedRun(NamedTuple):
    state: RunState
    trainer: dict[str, Any]
    """The `Trainer`'s state dict."""


def read_saved_run(folder: Path) -> SavedRun:
    path = folder / STATE_FILE
    saved = read_weights(path)
    check_format(saved.get("format_version"), FORMAT_VERSION, path)
    if saved.keys() != {"format_version", "run", "learner"}:
        raise CandleError(f"{path} is not candle's resume state")
    if saved["format_version"] == 1:
        last = folder / "last.safetensors"
        record = Checkpoint.read(last).training.document() if last.is_file() else None
        migrate_run_state(saved["run"], record)
    return SavedRun(RunState(**saved["run"]), saved["learner"])


def _cannot_resume(changed: str) -> CandleError:
    return CandleError(
        f"cannot resume, because this has changed: {changed}. Repeat the first command, or start "
        "a new run from its weights with --init"
    )
