"""What a run leaves in its folder: checkpoints, resume state, metrics, curves and samples."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.checkpoint import Checkpoint, average
from candle_cli.errors import CandleError
from candle_cli.imaging.images import write_image
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.metrics.metric import Metric
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import WriteError, to_json, write_bytes, write_csv, write_text
from candle_cli.storage.output_folder import OutputFolder
from candle_cli.training.curves import draw_curves
from candle_cli.training.history import Row, columns, ranked
from candle_cli.training.recipe import Recipe
from candle_cli.training.state import STATE_FILE, RunState
from candle_cli.training.validation import Validation

_CHECKPOINTS = ("best.safetensors", "last.safetensors", "average.safetensors")
_FOR_PEOPLE = ("recipe.json", "metrics.csv", "curves.png", "samples.png")


def check_unused(folder: OutputFolder, *, resume: bool, overwrite: bool) -> None:
    """Refuse to start anew over an earlier run, unless told to."""
    has_state = (folder.path / STATE_FILE).exists()
    if has_state:  # Perhaps from a release that kept no record of its files.
        found = (*folder.path.glob("top/step-*.safetensors"), *folder.path.glob("neighbours*.*"))
        others = (path.relative_to(folder.path).as_posix() for path in found)
        folder.adopt([STATE_FILE, *_CHECKPOINTS, *_FOR_PEOPLE, *others])
    if overwrite or (resume and has_state):
        return
    if has_state:
        raise CandleError(
            f"{folder.path} already holds a run; add --resume to go on, or choose another folder"
        )
    kept = [name for name in _CHECKPOINTS if name in folder.files and (folder.path / name).exists()]
    # A run that was killed before its first state has nothing to lose.
    if kept and not (resume and folder.earlier and not folder.earlier.finished):
        raise CandleError(
            f"{folder.path} holds the {kept[0]} of an earlier run, and no state to resume; "
            "choose another folder, or add --overwrite"
        )


def begin_run(folder: OutputFolder, *, resuming: bool, also: Sequence[str] = ()) -> None:
    names = [STATE_FILE, *_CHECKPOINTS, *_FOR_PEOPLE, *also]
    if resuming:
        folder.begin({}, [n for n in names if n not in folder.files], keep=list(folder.files))
        return
    folder.begin({}, names)
    for log in folder.path.glob("tensorboard/events.out.tfevents.*") if folder.earlier else ():
        log.unlink()


class RunFolder:
    def __init__(
        self,
        folder: OutputFolder,
        recipe: Recipe,
        state: RunState,
        best: Metric,
        progress: Progress,
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.folder, self.state, self.best, self.progress = folder, state, best, progress
        self.keep_best = recipe.average_best
        self._locked: set[str] = set()
        self._show("recipe.json", lambda path: write_text(path, to_json(recipe.document()) + "\n"))
        # Hides what a killed run logged after its last save.
        self._board = SummaryWriter(str(folder.path / "tensorboard"), purge_step=state.step + 1)

    def log(self, row: Row) -> None:
        for key, value in row.items():
            if key not in ("step", "stage") and math.isfinite(value):
                self._board.add_scalar(key, value, row["step"])

    def save_validated(self, checkpoint: Checkpoint, validation: Validation) -> None:
        step, steps = checkpoint.training.steps, self._best_steps()
        if steps[:1] == [step] or not steps:
            self._write("best.safetensors", checkpoint.write)
        if step in steps[: self.keep_best]:
            self._write(_kept(step), checkpoint.write)
        curves = draw_curves(self.state.history, self.best, list(validation.by_set))
        self._show("curves.png", lambda path: write_bytes(path, curves))
        if validation.pictures:
            sheet = contact_sheet(validation.pictures, ("input", "result", "truth"))
            self._show("samples.png", lambda path: write_image(path, sheet))
            self._board.add_image("samples", sheet, step, dataformats="HWC")

    def save(self, checkpoint: Checkpoint, training: dict[str, Any]) -> None:
        """The state goes last: whatever it counts as done is then already on disk."""
        self._write("last.safetensors", checkpoint.write)
        header = columns(self.state.history)
        rows = ([row.get(column, "") for column in header] for row in self.state.history)
        self._show("metrics.csv", lambda path: write_csv(path, header, rows))
        self._board.flush()
        self._write(STATE_FILE, lambda path: self.state.write(path, training))
        for step in self._best_steps()[self.keep_best :]:
            self.folder.remove(_kept(step))

    def finish(self) -> None:
        names = map(_kept, self._best_steps()[: self.keep_best])
        if kept := [Checkpoint.read(self.folder.path / name) for name in names]:
            # Checkpoints from before the refiner's stages have none, and cannot join the mean.
            alike = [checkpoint for checkpoint in kept if checkpoint.config == kept[0].config]
            record = kept[0].training.model_copy(update={"validation": {}})
            mean = replace(kept[0], weights=average(alike), training=record)
            self._write("average.safetensors", mean.write)
        self.folder.finish()

    def close(self) -> None:
        self._board.close()

    def _best_steps(self) -> list[int]:
        return [row["step"] for row in ranked(self.state.history, self.best)]

    def _write(self, name: str, write: Callable[[Path], object]) -> None:
        with self.folder.writing(name) as path:
            write(path)

    def _show(self, name: str, write: Callable[[Path], object]) -> None:
        """A file that a spreadsheet or a viewer holds open must not end the run."""
        try:
            self._write(name, write)
        except WriteError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            if name not in self._locked:
                self.progress.notice(f"{error}; it will be brought up to date once it is closed")
            self._locked.add(name)


def _kept(step: int) -> str:
    return f"top/step-{step}.safetensors"
