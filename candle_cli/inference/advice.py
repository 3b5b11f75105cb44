"""Notes for the cases in which the default mode is likely to be the wrong one."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import TYPE_CHECKING, Literal

from candle_cli.errors import counted
from candle_cli.imaging.sizes import Size, format_size

if TYPE_CHECKING:  # It imports torch.
    from candle_cli.checkpoints.checkpoint import Checkpoint

_NOTICEABLY_SMALLER = 0.8
"""A fraction of the working size's area."""


def advise_on_mode(
    checkpoint: "Checkpoint", working_size: Size | Literal["native"], sizes: Sequence[Size]
) -> Iterator[str]:
    """`sizes` are those of the images that were restored with `--mode auto`."""
    if working_size == "native":
        return
    area, spelled = prod(working_size), format_size(working_size)
    smaller = sum(prod(size) < _NOTICEABLY_SMALLER * area for size in sizes)
    if smaller and checkpoint.training.steps and working_size == checkpoint.config.working_size:
        yield (
            f"training resized every image to {spelled}, but {counted(smaller, 'smaller image')} "
            "ran without being enlarged. --mode resize enlarges them as training does"
        )
    larger = sum(prod(size) > area for size in sizes)
    if larger and checkpoint.config.is_foreign:
        yield (
            f"in guided mode, the network saw {counted(larger, 'image')} downscaled to about "
            f"{spelled}, so it could not change finer detail, such as noise. For that, use "
            "--mode whole or --mode tiled"
        )
