# TEMPORARY: use open_checkpoint(name, assets), checkpoint.build(device), Pipeline(model, settings)
from typing import Any

from candle_cli.checkpoints.assets import Assets
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.inference.pipeline import Pipeline
from candle_cli.models.inference_model import InferenceModel
from candle_cli.runtime.progress import SILENT


class Weights(Checkpoint):
    @classmethod
    def open(
        cls,
        name: Any,
        encoder_weights: Any = None,
        depth_model: Any = None,
        code: Any = (),
        progress: Any = SILENT,
    ) -> "Weights":
        return cls(
            **vars(open_checkpoint(name, Assets(encoder_weights, depth_model, code), progress))
        )

    @property
    def checkpoint(self) -> Checkpoint:
        return self

    def pipeline(self, settings: Any, device: Any, **options: bool) -> Pipeline:
        return Pipeline(self.build(device, **options), settings)


def module_pipeline(module: Any, config: Any, settings: Any, device: Any) -> Pipeline:
    return Pipeline(InferenceModel.from_module(module, config, device), settings)
