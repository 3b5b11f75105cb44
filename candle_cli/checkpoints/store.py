"""A checkpoint is one safetensors file that describes itself. It holds no encoder weights."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.models.model import Model
from candle_cli.runtime.files import to_json, write_bytes
from candle_cli.runtime.records import TrainingRecord
from candle_cli.runtime.schema import Stored
from candle_cli.runtime.weight_files import load_strictly

_METADATA_KEY = "candle"


class _Metadata(Stored):
    model: ModelConfig
    training: TrainingRecord


class ForeignCheckpointError(CandleError):
    """The file holds weights, but candle did not write it."""


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    weights: dict[str, Tensor]
    training: TrainingRecord

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        try:
            with safe_open(path, "pt") as file:
                text = (file.metadata() or {}).get(_METADATA_KEY)
                if text is None:
                    raise ForeignCheckpointError(f"{path} is not a candle checkpoint")
                metadata = _Metadata.from_json(text, path)
                weights = {key: file.get_tensor(key).float() for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise CandleError(f"{path} is cut off, or not a safetensors file") from error
        return cls(metadata.model, weights, metadata.training)

    def write(self, path: Path, dtype: torch.dtype = torch.float32) -> None:
        metadata = _Metadata(model=self.config, training=self.training)
        tensors = {key: value.to("cpu", dtype).contiguous() for key, value in self.weights.items()}
        write_bytes(path, save(tensors, {_METADATA_KEY: to_json(metadata.document())}))

    def relocated(self, encoder_file: Path | None, depth_model: str | None = None) -> "Checkpoint":
        """The same model, with its encoder's weights or its depth model found somewhere else."""
        encoder, depth = self.config.encoder, self.config.depth
        moved = {
            "encoder": encoder.model_copy(update={"file": encoder_file or encoder.file}),
            "depth": depth.model_copy(update={"model": depth_model or depth.model}),
        }
        return replace(self, config=self.config.model_copy(update=moved))

    def build(self, encoder: Encoder | None) -> Model:
        model = self.config.build(encoder)
        load_strictly(model, self.weights, "the checkpoint's weights do not fit its architecture")
        return model.eval()


def average(checkpoints: Sequence[Checkpoint]) -> dict[str, Tensor]:
    """The mean weights of checkpoints that share an architecture."""
    return {
        key: torch.stack([checkpoint.weights[key] for checkpoint in checkpoints]).mean(0)
        for key in checkpoints[0].weights
    }
