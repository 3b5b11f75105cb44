"""`state.pt`: the one file that holds everything a run needs to resume exactly."""

import io
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import torch

from candle_cli.doubts import refuse
from candle_cli.errors import CandleError
from candle_cli.metrics.metric import Metric
from candle_cli.models.parts import FILLED_IN
from candle_cli.runtime.settings import check_format, differences
from candle_cli.runtime.user_code import with_references
from candle_cli.storage.files import write_bytes
from candle_cli.storage.migrations import migrate_run_state
from candle_cli.storage.records import Lineage, Provenance
from candle_cli.storage.torch_files import read_weights
from candle_cli.training.recipe import Recipe
from candle_cli.training.training_data import TrainingData

STATE_FILE = "state.pt"
FORMAT_VERSION = 4
_FOUND = "|".join(FILLED_IN)
# These recipe keys may change on resume. They affect logging, memory or paths, or candle sets them.
_FREE_TO_CHANGE = re.compile(
    r"name|validate_every|log_every|precision|metrics|model\.encoder\.file|model\.depth\.model"
    rf"|data\.token_cache|model\.((network|network\.guidance|refiner)\.)?({_FOUND})\b.*"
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
    from_weights: bool = False
    """Whether the run started from trained weights, whose BatchNorm statistics stay frozen."""
    untrained: list[str] = field(default_factory=list)
    """The prefixes of the parts that did not start from those weights."""
    local_files: dict[str, Any] = field(default_factory=dict)
    """The hashes of a local encoder and depth model, as in a checkpoint."""
    data_names: list[str] = field(default_factory=list)
    splits: list[dict[str, Any]] | None = None
    """The `Split` of each data set. None in a state before version 4, until the run resumes."""
    search: dict[str, Any] = field(default_factory=dict)
    """The settings with which `finetune` retrieved its pairs."""
    fingerprint: str | None = None
    """A hash of the training and validation files. None in a state of version 1."""
    provenance: dict[str, Any] = field(default_factory=lambda: {"extra_data": False})
    """The `Lineage` that this run adds to that of its starting weights."""
    teachers: list[str] = field(default_factory=list)
    step: int = 0
    samples: int = 0
    skipped: int = 0
    seconds: float | None = 0.0
    history: list[HistoryRow] = field(default_factory=list)
    starting_scores: dict[str, float] = field(default_factory=dict)
    code: dict[str, str] = field(default_factory=dict)
    """The hash of each of the user's files, by its name in the run's latest copy of them."""
    data_files: dict[str, str] = field(default_factory=dict)
    """The hash of each file that the user's code read before step 1, by its name."""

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

    def check_settings(self, recipe: Recipe, search: Mapping[str, Any]) -> None:
        """Refuse to resume with a recipe, or a search, that would learn something else."""
        # The stored recipe is parsed again, so that keys added since then get their defaults.
        # The user's code is compared by file name, since the run may be on another machine.
        old, new = (
            with_references(each.document(), lambda name: PureWindowsPath(name).name)
            for each in (Recipe.parse(self.recipe, STATE_FILE), recipe)
        )
        keys = differences({"old": old, "new": new})
        changed = [key for key in keys if not _FREE_TO_CHANGE.fullmatch(key)][:3]
        changed += [key for key, value in self.search.items() if search.get(key) != value]
        if changed:
            raise CandleError(
                f"cannot resume, because this has changed: {', '.join(changed)}. Repeat the first "
                "command, or start a new run from its weights with --init"
            )

    def record_data(self, data: TrainingData) -> None:
        """Record the data that the run trains on. A resumed run refuses files that changed."""
        if self.fingerprint not in (None, data.fingerprint):
            refuse(
                "other-data",
                f"cannot resume, because the data has changed (it was {', '.join(self.data_names)})"
                ". Name the first command's data, or start a new run from the weights with --init",
            )
        self.data_names, self.fingerprint = list(data.names), data.fingerprint
        self.splits = [split.document() for split in data.splits]
        self.inherit(data.provenance)

    def inherit(self, *parts: Provenance) -> None:
        """Add to the run's lineage. That includes the checks that were overridden so far."""
        lineage = Lineage.of([Lineage(**self.provenance), *parts])
        self.provenance = lineage.with_overridden().document()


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
    migrate_run_state(saved, folder)
    return SavedRun(RunState(**saved["run"]), saved["learner"])
