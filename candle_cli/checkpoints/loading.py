"""Opening whatever `--weights` names."""

from pathlib import Path

from candle_cli.checkpoints.bundled import find_weights
from candle_cli.checkpoints.convert import read_upstream_densesr
from candle_cli.checkpoints.store import Checkpoint


def open_checkpoint(name: str | Path | None) -> Checkpoint:
    """A bundled name, one of our files, or the DenseSR authors' PyTorch file."""
    path = find_weights(name)
    is_pytorch = path.suffix.lower() in (".pth", ".pt", ".ckpt")
    return read_upstream_densesr(path) if is_pytorch else Checkpoint.read(path)
