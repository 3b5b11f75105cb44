"""The mean of several checkpoints, as one checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from candle_cli.checkpoints.assets import find_checkpoint
from candle_cli.checkpoints.checkpoint import Checkpoint, mean_weights, open_checkpoint
from candle_cli.checkpoints.local_files import without_paths
from candle_cli.data.leakage import mixed_data
from candle_cli.doubts import refuse
from candle_cli.errors import CandleError
from candle_cli.models.parts import without_filled_in
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.settings import differences
from candle_cli.storage.output_file import OutputFile
from candle_cli.storage.records import Lineage

_MAY_DIFFER = ("tile", "working_size", "tta")
MIN_CORRELATION = 0.5
"""Weights from one run, or from one starting checkpoint, correlate more than this."""


def average_files(
    names: Sequence[str], output: Path, *, overwrite: bool = False, progress: Progress = SILENT
) -> Checkpoint:
    """Write the mean of `names` to `output`. A name that is given twice counts twice."""
    paths = [find_checkpoint(name) for name in names]
    if output.is_dir() or output.suffix.lower() != ".safetensors":
        raise CandleError(f"{output} must be a file whose name ends in .safetensors")
    claimed = OutputFile.claim(output, "average", overwrite=overwrite, inputs=paths)

    checkpoints = [open_checkpoint(path, require_code=False) for path in paths]
    first = checkpoints[0]
    for name, other in zip(names[1:], checkpoints[1:], strict=True):
        _check_related(first, other, f"{names[0]} and {name}")
    for key in _MAY_DIFFER:
        if len({getattr(each.config, key) for each in checkpoints}) > 1:
            progress.notice(f"the checkpoints differ in {key}; the mean has that of {names[0]}")

    records = [checkpoint.training for checkpoint in checkpoints]
    lineage = Lineage.of([*records, mixed_data([each.trained_on for each in records])])
    used = (name for each in records for name in (*each.teachers, each.downloaded_from) if name)
    record = first.training.model_copy(
        update={
            **lineage.with_overridden().model_dump(),
            "data": tuple(dict.fromkeys(name for each in records for name in each.data)),
            "teachers": tuple(dict.fromkeys(used)),
            "downloaded_from": None,
            "validation": {},  # The mean has not been validated.
        }
    )
    mean = Checkpoint(first.config, mean_weights(checkpoints), record, first.local_files)
    with claimed.writing() as path:
        mean.write(path)
    return mean


def _check_related(first: Checkpoint, other: Checkpoint, both: str) -> None:
    for key, values in differences({0: _architecture(first), 1: _architecture(other)}).items():
        one, two = (
            "set" if isinstance(value, Mapping) else "absent" if value is None else value
            for value in values.values()
        )
        raise CandleError(
            f"{both} cannot be averaged: {key} is {one} in one and {two} in the other"
        )
    remedy = "To combine such models, use candle ensemble"
    if (correlation := _correlation(first, other)) < MIN_CORRELATION:
        refuse(
            "unrelated-weights",
            f"the weights of {both} are unrelated (their correlation is {correlation:.2f}), as "
            f"those of two seeds are, so their mean is far worse than either. {remedy}",
        )
    ours, theirs = (set(each.config.code_hashes.values()) for each in (first, other))
    if ours and theirs and ours != theirs:
        refuse("edited-code", f"{both} were trained with different code. {remedy}")
    if first.local_files != other.local_files:
        refuse("other-encoder", f"{both} have different encoder or depth files. {remedy}")


def _correlation(first: Checkpoint, second: Checkpoint) -> float:
    """The mean correlation of the kernels and matrices, weighted by their sizes."""
    total = size = 0.0
    for key, tensor in first.weights.items():
        if tensor.is_floating_point() and tensor.dim() > 1 and tensor.numel() > 1:
            value = torch.stack([tensor.flatten(), second.weights[key].flatten()]).corrcoef()[0, 1]
            if value.isfinite():  # A constant tensor has no correlation.
                total += value.item() * tensor.numel()
                size += tensor.numel()
    return total / size if size else 1.0


def _architecture(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings and tensor shapes that must be equal in all checkpoints."""
    config = checkpoint.config
    model = without_filled_in(without_paths(config.document()))  # Code is compared separately.
    unused = {"encoder": not config.uses_encoder, "depth": not config.used_depth}
    return {
        "model": {k: v for k, v in model.items() if k not in _MAY_DIFFER and not unused.get(k)},
        "shape": {key: tuple(value.shape) for key, value in checkpoint.weights.items()},
    }
