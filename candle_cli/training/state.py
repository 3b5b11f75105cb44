"""Resume state: one file that holds all that a run needs to go on exactly."""

import io
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from candle_cli.errors import CandleError
from candle_cli.runtime.files import write_bytes
from candle_cli.runtime.schema import check_format
from candle_cli.runtime.weight_files import read_weights
from candle_cli.training.recipe import Recipe

STATE_FILE = "state.pt"
FORMAT_VERSION = 1
# These change how a run is watched or fitted into memory, and not what it learns.
_FREE_TO_CHANGE = re.compile(
    r"name|validate_every|log_every|model\.encoder\.file|stages\.\d+\.(accumulate|checkpoint_activations)"
)


@dataclass
class RunState:
    recipe: dict[str, Any]
    pair_counts: list[int]
    inherited: dict[str, Any]
    """The training record of the weights that the run started from."""
    step: int = 0
    samples: int = 0
    skipped: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    starting_scores: dict[str, float] = field(default_factory=dict)

    def write(self, folder: Path, learner: dict[str, Any]) -> None:
        # Through memory: torch.save reports a full disk as an obscure RuntimeError.
        buffer = io.BytesIO()
        torch.save(
            {"format_version": FORMAT_VERSION, "run": asdict(self), "learner": learner}, buffer
        )
        write_bytes(folder / STATE_FILE, buffer.getbuffer())

    @classmethod
    def read(cls, folder: Path) -> tuple["RunState", dict[str, Any]]:
        saved = read_weights(folder / STATE_FILE)
        check_format(saved.get("format_version"), FORMAT_VERSION, folder / STATE_FILE)
        if saved.keys() != {"format_version", "run", "learner"}:
            raise CandleError(f"{folder / STATE_FILE} is not candle's resume state")
        return cls(**saved["run"]), saved["learner"]

    def check_matches(self, recipe: Recipe, pair_counts: list[int]) -> None:
        # Parsed again, so that settings added since then take their defaults on both sides.
        changed = _differences(Recipe.parse(self.recipe, STATE_FILE).document(), recipe.document())
        if pair_counts != self.pair_counts:
            changed.append(f"the number of pairs (it was {self.pair_counts})")
        if changed:
            raise CandleError(
                f"cannot resume, because this has changed: {', '.join(changed[:3])}. Repeat the "
                "first command, or start a new run from its weights with --init"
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
