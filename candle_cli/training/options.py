"""The flags that `train` and `finetune` share. This module does not import torch."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from candle_cli.runtime.settings import Settings, flag


class RunOptions(Settings):
    """How a run uses the machine and its folder. These options do not change what it learns."""

    dry_run: bool = flag(False, "Check everything and show the plan. Train and write nothing.")
    memory: float | None = flag(
        None, "With --dry-run: plan for a GPU of this size.", metavar="GIB", ge=1
    )
    device: str = flag(
        "auto",
        "auto, cpu, cuda, cuda:N or mps.",
        metavar="NAME",
        pattern=r"^(auto|cpu|cuda(:\d+)?|mps)$",
    )
    devices: int = flag(1, "GPUs to use, or workers on a CPU.", ge=1)
    nodes: int = flag(1, "Machines, under torchrun or srun.", ge=1, le=4096)
    workers: int | None = flag(None, "Data loader processes for each device.", ge=0, le=256)
    compiled: bool = flag(
        False, "Use torch.compile: slow to start, and needs a compiler.", name="--compile"
    )
    resume: bool = flag(False, "Continue the run in the output folder, exactly.")
    overwrite: bool = flag(False, "Replace an earlier run in the output folder.")
    metric_weights: Path | None = flag(
        None,
        "A folder with alexnet and inception weights, instead of downloads.",
        metavar="DIR",
        envvar="CANDLE_METRIC_WEIGHTS",
    )

    @model_validator(mode="after")
    def _check_memory(self) -> Self:
        if self.memory and not self.dry_run:
            raise ValueError("--memory only makes a plan, so it needs a dry run: add --dry-run")
        return self
