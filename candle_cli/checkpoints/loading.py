# TEMPORARY: use checkpoints.checkpoint.open_checkpoint(name, assets, progress)
from typing import Any

from candle_cli.checkpoints import checkpoint
from candle_cli.checkpoints.assets import Assets
from candle_cli.runtime.progress import SILENT


def open_checkpoint(
    name: Any,
    encoder_weights: Any = None,
    depth_model: Any = None,
    code: Any = (),
    progress: Any = SILENT,
) -> checkpoint.Checkpoint:
    assets = Assets(encoder_weights, depth_model, code)
    return checkpoint.open_checkpoint(name, assets, progress, require_code=False)
