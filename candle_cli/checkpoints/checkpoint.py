"""A checkpoint is one safetensors file that describes itself. It holds no encoder weights."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from candle_cli.checkpoints.local_files import LocalFiles, locate, without_paths
from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.models.model import Model
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.settings import Stored
from candle_cli.storage.files import to_json, write_bytes
from candle_cli.storage.records import TrainingRecord
from candle_cli.storage.weight_files import is_safetensors, load_strictly

_METADATA_KEY = "candle"


class _Metadata(Stored):
    format_version: int = 2
    model: ModelConfig
    training: TrainingRecord
    local_files: LocalFiles = LocalFiles()


class ForeignCheckpointError(CandleError):
    """The file holds weights, but candle did not write it."""


@dataclass(frozen=True)
class Checkpoint:
    config: ModelConfig
    weights: dict[str, Tensor]
    training: TrainingRecord
    local_files: LocalFiles = field(default_factory=LocalFiles)

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """One of candle's own files. `open_checkpoint` takes every kind."""
        foreign = ForeignCheckpointError(f"{path} is not a candle checkpoint")
        if not is_safetensors(path):
            raise foreign
        try:
            with safe_open(path, "pt") as file:
                text = (file.metadata() or {}).get(_METADATA_KEY)
                if text is None:
                    raise foreign
                metadata = _Metadata.from_json(text, path)
                weights = {key: _cast(file.get_tensor(key), torch.float32) for key in file.keys()}  # noqa: SIM118
        except SafetensorError as error:
            raise CandleError(f"{path} is cut off or damaged; copy it again") from error
        return cls(metadata.model, weights, metadata.training, metadata.local_files)

    def write(self, path: Path, dtype: torch.dtype = torch.float32) -> None:
        """Store floats as `dtype`, and other tensors as they are. No local path is stored."""
        local_files = self.local_files.updated(self.config)
        document = _Metadata(
            model=self.config, training=self.training, local_files=local_files
        ).document()
        tables, record = [document], document["training"]
        while record:
            tables.append(record["recipe"])
            record = record["started_from"]
        for table in tables:
            if "model" in table:
                table["model"] = without_paths(table["model"])
        tensors = {key: _cast(value, dtype) for key, value in self.weights.items()}
        write_bytes(path, save(tensors, {_METADATA_KEY: to_json(document)}))

    def relocated(
        self,
        encoder_weights: Path | None = None,
        depth_model: str | None = None,
        code: Sequence[str] = (),
        progress: Progress = SILENT,
    ) -> "Checkpoint":
        """Ready for this machine: its encoder and depth model found, and the user's code bound."""
        config = locate(self.config, self.local_files, encoder_weights, depth_model, progress)
        return replace(self, config=config.with_code(code) if code else config)

    def build(self, encoder: Encoder | None) -> Model:
        model = self.config.build(encoder, self.weights)
        load_strictly(model, self.weights, "the checkpoint's weights do not fit its architecture")
        return model.eval()


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Always a copy: safetensors refuses tied weights, which share their memory."""
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


def average(checkpoints: Sequence[Checkpoint]) -> dict[str, Tensor]:
    """The mean weights of checkpoints that share an architecture. Integers are the first one's."""
    return {
        key: torch.stack([checkpoint.weights[key] for checkpoint in checkpoints]).mean(0)
        if first.is_floating_point() or first.is_complex()
        else first
        for key, first in checkpoints[0].weights.items()
    }
