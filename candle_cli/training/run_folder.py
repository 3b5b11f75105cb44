"""The files in a run's folder: checkpoints, resume state, metrics, curves and sample images."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.checkpoint import Checkpoint, mean_weights
from candle_cli.errors import CandleError
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.imaging.writing import write_image
from candle_cli.metrics.metric import Metric
from candle_cli.reports.plots import as_png, literal, new_figure
from candle_cli.runtime.code_roots import source_hash
from candle_cli.runtime.progress import Progress
from candle_cli.storage.files import WriteError, to_json, write_bytes, write_csv, write_text
from candle_cli.storage.migrations import unrecorded_run_files
from candle_cli.storage.output_folder import OutputFolder, lock_folder
from candle_cli.training.differences import setting_text
from candle_cli.training.recipe import Recipe
from candle_cli.training.state import STATE_FILE, HistoryRow, RunState
from candle_cli.training.validation import ValidationResult

_CHECKPOINTS = ("best.safetensors", "last.safetensors", "average.safetensors")
_RUN_FILES = (STATE_FILE, *_CHECKPOINTS, "recipe.json", "metrics.csv", "curves.png", "samples.png")
_FIRST_COLUMNS = (
    *("step", "stage", "samples", "rate", "loss", "skipped"),
    *("psnr", "ssim", "colour", "count"),
)


@contextmanager
def lock_run_folder(
    path: Path,
    command: str,
    inputs: Sequence[Path],
    resume: bool,
    overwrite: bool,
    progress: Progress,
) -> Iterator[OutputFolder]:
    """Lock the folder. An earlier run in it is an error, without `resume` or `overwrite`."""
    with lock_folder(path, command, inputs, overwrite=overwrite, progress=progress) as folder:
        folder.adopt(unrecorded_run_files(path))
        has_state = (path / STATE_FILE).exists()
        if has_state and not (resume or overwrite):
            raise CandleError(
                f"{path} already holds a run; add --resume to go on, or choose another folder"
            )
        weights = [name for name in _CHECKPOINTS if name in folder.files and (path / name).exists()]
        # A run that was killed before it saved its first state may simply start again.
        is_unfinished = folder.earlier and not folder.earlier.finished
        if weights and not (
            has_state
            or overwrite
            or (is_unfinished and (resume or _is_untrained(path / weights[-1])))
        ):
            raise CandleError(
                f"{path} holds the {weights[0]} of an earlier run, and no state to resume; "
                "choose another folder, or add --overwrite"
            )
        yield folder


def _is_untrained(checkpoint: Path) -> bool:
    return Checkpoint.read(checkpoint).training.steps == 0


def begin_run(folder: OutputFolder, *, resuming: bool, extra_files: Sequence[str] = ()) -> None:
    """Declare the run's files. A new run replaces an earlier one at its first save."""
    names = [*_RUN_FILES, *extra_files]
    if resuming:
        folder.begin({}, [n for n in names if n not in folder.files], keep=list(folder.files))
        return
    folder.begin({}, names)
    if folder.earlier:
        for log in folder.path.glob("tensorboard/events.out.tfevents.*"):
            log.unlink()


class RunFolder:
    """Writes the files while the run trains. Only the main process has one."""

    def __init__(
        self,
        output: OutputFolder,
        recipe: Recipe,
        state: RunState,
        best_metric: Metric,
        progress: Progress,
    ) -> None:
        from torch.utils.tensorboard import SummaryWriter  # Slow to import.
        from torch.utils.tensorboard.summary import hparams

        self.output, self.state, self.progress = output, state, progress
        self.best_metric, self.average_best = best_metric, recipe.average_best
        self._open_elsewhere: set[str] = set()
        text = to_json(recipe.document()) + "\n"
        self._try_to_write("recipe.json", lambda path: write_text(path, text))
        # `purge_step` hides what a killed run logged after its last save.
        self._board = SummaryWriter(str(output.path / "tensorboard"), purge_step=state.step + 1)
        # `add_hparams` would write a second run, with one made-up score.
        _, start, _ = hparams(dict(_flattened(recipe.document())), {})
        self._board._get_file_writer().add_summary(start, state.step)

    def keep_code(self, texts: Mapping[str, bytes]) -> None:
        """Copy the user's code into code/. If it changes on resuming, it gets another folder."""
        earlier, hashes = self.state.code, {name: source_hash(text) for name, text in texts.items()}
        if set(hashes.values()) == set(earlier.values()):
            return
        folder = f"code-from-step-{self.state.step + 1}" if earlier else "code"
        for name, text in texts.items():
            self._write(f"{folder}/{name}", partial(write_bytes, data=text))
        self.state.code = hashes

    def log(self, row: HistoryRow) -> None:
        for key, value in row.items():
            if key not in ("step", "stage") and math.isfinite(value):
                self._board.add_scalar(key, value, row["step"])

    def save_validation(self, checkpoint: Checkpoint, result: ValidationResult) -> None:
        """Keep the checkpoint if it is among the best, and draw the curves and the samples."""
        step, best_steps = checkpoint.training.steps, self._best_steps()
        if not best_steps or best_steps[0] == step:
            self._write("best.safetensors", checkpoint.write)
        if step in best_steps[: self.average_best]:
            self._write(_top_checkpoint(step), checkpoint.write)
        curves = as_png(draw_curves(self.state.history, self.best_metric, list(result.by_set)))
        self._try_to_write("curves.png", lambda path: write_bytes(path, curves))
        if result.samples:
            sheet = contact_sheet(result.samples, ("input", "result", "ground truth"))
            self._try_to_write("samples.png", lambda path: write_image(path, sheet))
            self._board.add_image("samples", sheet, step, dataformats="HWC")

    def save(self, checkpoint: Checkpoint, trainer_state: dict[str, Any]) -> None:
        """The state is written last, so everything that it counts as done is already on disk."""
        self._write("last.safetensors", checkpoint.write)
        history = self.state.history
        header = list(dict.fromkeys([*_FIRST_COLUMNS, *(key for row in history for key in row)]))
        rows = ([row.get(column, "") for column in header] for row in history)
        self._try_to_write("metrics.csv", lambda path: write_csv(path, header, rows))
        self._board.flush()
        self._write(STATE_FILE, lambda path: self.state.write(path, trainer_state))
        if self.output.is_staging:
            self.output.replace_earlier()
        for step in self._best_steps()[self.average_best :]:
            self.output.remove(_top_checkpoint(step))

    def finish(self) -> None:
        """Average the best checkpoints, if the recipe asks for it, and mark the run as finished."""
        names = map(_top_checkpoint, self._best_steps()[: self.average_best])
        if top := [Checkpoint.read(self.output.path / name) for name in names]:
            # Checkpoints with and without the refiner cannot be averaged. The best one decides.
            matching = [checkpoint for checkpoint in top if checkpoint.config == top[0].config]
            # The latest record has all that was trained on. The best may be the starting weights'.
            latest = max((each.training for each in matching), key=lambda record: record.steps)
            record = latest.model_copy(update={"validation": {}})
            mean = replace(top[0], weights=mean_weights(matching), training=record)
            self._write("average.safetensors", mean.write)
        self.output.finish()

    def close(self) -> None:
        self._board.close()

    def _best_steps(self) -> list[int]:
        return [row["step"] for row in self.state.best_first(self.best_metric)]

    def _write(self, name: str, write: Callable[[Path], object]) -> None:
        with self.output.writing(name) as path:
            write(path)

    def _try_to_write(self, name: str, write: Callable[[Path], object]) -> None:
        """On Windows, a spreadsheet or a viewer may lock the file. That must not end the run."""
        try:
            self._write(name, write)
        except WriteError as error:
            if not isinstance(error.__cause__, PermissionError):
                raise
            if name not in self._open_elsewhere:
                self.progress.notice(f"{error}; it will be brought up to date once it is closed")
            self._open_elsewhere.add(name)


def _flattened(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting under its key as `--set` spells it, as a number, a switch or text."""
    if key == "stages":
        value = {stage["name"]: stage for stage in value}
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _flattened(item, f"{key}.{name}".lstrip("."))
    elif value is not None:
        yield key, value if isinstance(value, int | float) else setting_text(value)


def _top_checkpoint(step: int) -> str:
    return f"top/step-{step}.safetensors"


def draw_curves(history: Sequence[HistoryRow], metric: Metric, set_names: Sequence[str]) -> Any:
    """A figure of the loss, each data set's validation score, and the learning rate."""
    figure, (loss, score, lr) = new_figure(3)
    for stage in dict.fromkeys(row["stage"] for row in history):
        rows = [row for row in history if row["stage"] == stage]
        _plot_column(loss, rows, "loss", label=literal(stage))
        _plot_column(lr, rows, "rate")
    for number, name in enumerate(set_names):
        prefix = f"{name}/" if number else ""
        line = _plot_column(score, history, prefix + metric.name, label=literal(name))
        _plot_column(score, history, f"{prefix}input_{metric.name}", ":", color=line.get_color())
    loss.set(title="Training loss", xlabel="step")
    score.set(title=f"Validation {literal(metric.title)} (dotted: the inputs)", xlabel="step")
    lr.set(title="Learning rate", xlabel="step")
    loss.legend(frameon=False)
    if set_names:
        score.legend(frameon=False)
    return figure


def _plot_column(
    axis: Any, history: Sequence[HistoryRow], key: str, style: str = ".-", **options: Any
) -> Any:
    rows = [row for row in history if key in row]
    return axis.plot([row["step"] for row in rows], [row[key] for row in rows], style, **options)[0]
