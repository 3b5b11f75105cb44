"""What a run leaves for people: checkpoints, a table of metrics, curves, samples and logs."""

import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.store import Checkpoint, average
from candle_cli.imaging.images import Image, write_image
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.reports.plots import plot_curves
from candle_cli.runtime.files import write_csv

COLUMNS = ("step", "stage", "samples", "rate", "loss", "skipped", "psnr", "ssim", "colour", "count")


class RunFolder:
    def __init__(self, path: Path, first_step: int, keep_best: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self.path, self.keep_best = path, keep_best
        # Hides what a killed run logged after its last save.
        self._board = SummaryWriter(str(path / "tensorboard"), purge_step=first_step + 1)

    def log(self, row: dict[str, Any]) -> None:
        for key, value in row.items():
            if key not in ("step", "stage") and math.isfinite(value):
                self._board.add_scalar(key, value, row["step"])

    def save_last(self, checkpoint: Checkpoint, history: list[dict[str, Any]]) -> None:
        checkpoint.write(self.path / "last.safetensors")
        rows = ([row.get(column, "") for column in COLUMNS] for row in history)
        write_csv(self.path / "metrics.csv", COLUMNS, rows)
        self._board.flush()

    def save_validated(
        self, checkpoint: Checkpoint, history: list[dict[str, Any]], pictures: list[list[Image]]
    ) -> None:
        step = checkpoint.training.steps
        ranked = _best_steps(history)
        if ranked[0] == step:
            checkpoint.write(self.path / "best.safetensors")
        if step in ranked[: self.keep_best]:
            checkpoint.write(self._kept(step))
        plot_curves(history, self.path / "curves.png")
        write_image(
            self.path / "samples.png", contact_sheet(pictures, ("input", "result", "truth"))
        )

    def drop_outranked(self, history: list[dict[str, Any]]) -> None:
        for step in _best_steps(history)[self.keep_best :]:
            self._kept(step).unlink(missing_ok=True)

    def save_average(self, history: list[dict[str, Any]]) -> None:
        kept = [
            Checkpoint.read(self._kept(step)) for step in _best_steps(history)[: self.keep_best]
        ]
        if kept:
            # Checkpoints from before the refiner's stages have none, and cannot join the mean.
            alike = [checkpoint for checkpoint in kept if checkpoint.config == kept[0].config]
            record = kept[0].training.model_copy(update={"validation": {}})
            mean = replace(kept[0], weights=average(alike), training=record)
            mean.write(self.path / "average.safetensors")

    def close(self) -> None:
        self._board.close()

    def _kept(self, step: int) -> Path:
        return self.path / "top" / f"step-{step}.safetensors"


def _best_steps(history: list[dict[str, Any]]) -> list[int]:
    validated = (row for row in history if "psnr" in row)
    return [row["step"] for row in sorted(validated, key=lambda row: -row["psnr"])]
