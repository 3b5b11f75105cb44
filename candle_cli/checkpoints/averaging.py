"""The mean of several checkpoints, as one checkpoint."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from candle_cli.checkpoints.assets import find_checkpoint
from candle_cli.checkpoints.checkpoint import Checkpoint, mean_weights, open_checkpoint
from candle_cli.checkpoints.local_files import without_paths
from candle_cli.errors import CandleError
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.settings import differences
from candle_cli.storage.files import make_output_folder
from candle_cli.storage.records import Provenance

_MAY_DIFFER = ("tile", "working_size")


def average_files(
    names: Sequence[str], output: Path, *, overwrite: bool = False, progress: Progress = SILENT
) -> Checkpoint:
    """Write the mean of `names` to `output`. A name that is given twice counts twice."""
    paths = [find_checkpoint(name) for name in names]
    if output.is_dir() or output.suffix.lower() != ".safetensors":
        raise CandleError(f"{output} must be a file whose name ends in .safetensors")
    if output.exists() and any(output.samefile(path) for path in paths):
        raise CandleError(f"{output} is one of the checkpoints to average; choose another file")
    if output.exists() and not overwrite:
        raise CandleError(f"{output} exists; choose another file, or add --overwrite")

    checkpoints = [open_checkpoint(path, require_code=False) for path in paths]
    first = checkpoints[0]
    for name, other in zip(names[1:], checkpoints[1:], strict=True):
        if difference := _first_difference(first, other):
            raise CandleError(f"{names[0]} and {name} cannot be averaged: {difference}")
    if len({(each.config.tile, each.config.working_size) for each in checkpoints}) > 1:
        progress.notice(f"the tiles or working sizes differ; the mean has those of {names[0]}")
    if len({each.local_files for each in checkpoints}) > 1:
        progress.notice(
            "they were trained with different encoder or depth files, so the mean is valid only "
            "if those hold the same weights"
        )

    records = [checkpoint.training for checkpoint in checkpoints]
    record = first.training.model_copy(
        update={
            **Provenance.of(records).document(),
            "data": tuple(dict.fromkeys(name for each in records for name in each.data)),
            "trained_on": tuple(sorted({gt for each in records for gt in each.trained_on})),
            "validation": {},  # The mean has not been validated.
        }
    )
    mean = Checkpoint(first.config, mean_weights(checkpoints), record, first.local_files)
    make_output_folder(output.parent)
    mean.write(output)
    return mean


def _architecture(checkpoint: Checkpoint) -> dict[str, Any]:
    """The settings and tensor shapes that must be equal in all checkpoints."""
    config = checkpoint.config
    model = without_paths(config.document())
    unused = {"encoder": not config.uses_encoder, "depth": not config.used_depth}
    return {
        "model": {k: v for k, v in model.items() if k not in _MAY_DIFFER and not unused.get(k)},
        "shape": {key: tuple(value.shape) for key, value in checkpoint.weights.items()},
    }


def _first_difference(first: Checkpoint, second: Checkpoint) -> str | None:
    found = differences({"one": _architecture(first), "other": _architecture(second)})
    for key, values in found.items():
        one, other = (
            "set" if isinstance(value, Mapping) else "absent" if value is None else value
            for value in values.values()
        )
        return f"{key} is {one} in one and {other} in the other"
    return None
