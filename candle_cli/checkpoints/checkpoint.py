"""A checkpoint is one safetensors file that describes its own model. It holds no encoder weights.

This is the one way from `--weights` to restored images:

    checkpoint = open_checkpoint(name, assets)
    model = checkpoint.build(device)
    restored = Pipeline(model, settings)(image)
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from candle_cli.checkpoints.assets import NO_ASSETS, Assets, find_checkpoint
from candle_cli.checkpoints.foreign import ForeignFile
from candle_cli.checkpoints.local_files import (
    LocalFiles,
    identify_assets,
    with_assets,
    without_folders_of_weights,
    without_paths,
)
from candle_cli.checkpoints.own_code import advising_saved_code, refuse_edited_code
from candle_cli.encoders.dino import Encoder
from candle_cli.encoders.hub import hub_origin
from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.models.inference_model import GeometrySource, InferenceModel
from candle_cli.models.model import Model
from candle_cli.models.restormer.strips import convert_to_strips
from candle_cli.runtime.opened_files import OPENED_AS_WEIGHTS
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.runtime.seeds import seeded
from candle_cli.runtime.settings import Stored
from candle_cli.runtime.user_code import with_references, without_folders
from candle_cli.storage.files import to_json, write_bytes
from candle_cli.storage.hashing import content_hash, file_hash
from candle_cli.storage.migrations import migrate_imported_model
from candle_cli.storage.records import TrainingRecord
from candle_cli.storage.torch_files import is_safetensors, load_strictly

_METADATA_KEY = "candle"


class _Metadata(Stored):
    format_version: int = 4
    model: ModelConfig
    training: TrainingRecord
    local_files: LocalFiles = LocalFiles()


class ForeignCheckpointError(CandleError):
    """The file holds weights, but candle did not write it."""


@dataclass(frozen=True)
class Checkpoint:
    """A model's config, weights and training record, on the CPU."""

    config: ModelConfig
    weights: dict[str, Tensor]
    training: TrainingRecord
    local_files: LocalFiles = field(default_factory=LocalFiles)
    path: Path = Path()
    sha256: str = ""
    """The file and its hash. Only `open_checkpoint` sets these two."""

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Read a file that candle wrote, unchanged. For `--weights`, use `open_checkpoint`."""
        foreign = ForeignCheckpointError(f"{path} is not a candle checkpoint")
        if not is_safetensors(path):
            raise foreign
        with _opened(path) as file:
            text = (file.metadata() or {}).get(_METADATA_KEY)
            if text is None:
                raise foreign
            metadata = _Metadata.from_json(text, path)
            weights = {key: _cast(file.get_tensor(key), torch.float32) for key in file.keys()}  # noqa: SIM118
        config = metadata.model
        if metadata.format_version < 4 and metadata.training.imported_from:
            config = ModelConfig.parse(migrate_imported_model(config.document()), path)
        return cls(config, weights, metadata.training, metadata.local_files)

    def write(self, path: Path, dtype: torch.dtype = torch.float32) -> None:
        """Store floats as `dtype`, and other tensors as they are. No local path is stored."""
        local_files = self.local_files.updated(self.config)
        document = _Metadata(
            model=self.config, training=self.training, local_files=local_files
        ).document()
        document["model"], record = without_paths(document["model"]), document["training"]
        while record:  # The recipes of this run, and of the runs before it, hold paths too.
            recipe = with_references(record["recipe"], without_folders)
            recipe = record["recipe"] = without_folders_of_weights(recipe)
            if "model" in recipe:
                recipe["model"] = without_paths(recipe["model"])
            record = record["started_from"]
        tensors = {key: _cast(value, dtype) for key, value in self.weights.items()}
        write_bytes(path, save(tensors, {_METADATA_KEY: to_json(document)}))

    def build(
        self, device: torch.device, *, has_maps: bool = False, compiled: bool = False
    ) -> InferenceModel:
        """Build the network and its encoder on `device`, for inference.

        `has_maps` says that each image will come with its own depth or normal map.
        """
        geometry = GeometrySource(
            self.geometry,
            self.config.depth,
            device,
            has_maps=has_maps,
            normals=self.config.normals_order,
        )
        network, encoder = self.build_networks(device)
        if compiled:
            network.compile()
        elif device.type == "cpu":
            convert_to_strips(network)
        model = InferenceModel(self.config, network, encoder, device, geometry)
        model.is_trained_here = self.training.steps + self.training.earlier_samples > 0
        return model

    def build_networks(self, device: torch.device) -> tuple[Model, Encoder | None]:
        """The model with its weights, and its encoder. `device` is where they will run."""
        encoder = self.config.load_encoder()
        # A network may draw numbers that are not among its weights, as it did in training.
        with seeded(self.training.recipe.get("seed", 0), device):
            network = self.config.build(encoder, self.weights)
        load_strictly(network, self.weights, "the checkpoint's weights do not fit its architecture")
        return network.eval(), encoder

    @property
    def geometry(self) -> str:
        """The maps that guide the network: depth, normals or none."""
        return self.config.geometry

    @property
    def code(self) -> tuple[str, ...]:
        """The values of --code that hold the user's parts."""
        parts = self.config.own_parts.values()
        return tuple(dict.fromkeys(each for part in parts for each in part.code))

    @property
    def sources(self) -> dict[str, str]:
        """The hash or name of each asset that is not the default. Run records store these."""
        return identify_assets(self.config)

    def data_files(self) -> dict[str, str]:
        """The hash of each file that the user's parts have read so far, by its absolute path.

        Results depend on these files too. Ask after the network has run.
        """
        parts = self.config.own_parts.values()
        files = (path for part in parts for path in part.code_files().data_files)
        return {str(path): content_hash(path) for path in files}


def open_checkpoint(
    name: str | Path | None,
    assets: Assets = NO_ASSETS,
    progress: Progress = SILENT,
    *,
    require_code: bool = True,
) -> Checkpoint:
    """Open whatever `--weights` names: candle's weights or another project's, with its assets.

    The file's content decides how it is read. The user's code, which must be in `assets.code`, and
    the encoder are refused if they differ from those of training. A caller that will not build the
    network, or checks these itself, passes `require_code=False`.
    """
    path = find_checkpoint(name)
    try:
        checkpoint = Checkpoint.read(path)
    except ForeignCheckpointError:
        found = ForeignFile(path, progress).as_known_network()
        checkpoint = Checkpoint(*found, TrainingRecord(imported_from=path.name))
    config = with_assets(checkpoint.config, checkpoint.local_files, assets)
    if require_code:
        with advising_saved_code(path.parent):
            config = config.with_code(assets.code)
        refuse_edited_code(checkpoint.config.code_hashes, config.code_hashes, path.parent)
        checkpoint.local_files.check(config)
    OPENED_AS_WEIGHTS.add(Path(os.path.abspath(path)))
    training = with_origin(checkpoint.training, path)
    return replace(checkpoint, config=config, training=training, path=path, sha256=file_hash(path))


def read_training_record(path: Path) -> TrainingRecord:
    """Read only the header of a checkpoint, which is quick."""
    with _opened(path) as file:
        text = (file.metadata() or {}).get(_METADATA_KEY, "")
    return _Metadata.from_json(text, path).training


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except SafetensorError as error:
        raise CandleError(f"{path} is cut off or damaged; copy it again") from error


def with_origin(training: TrainingRecord, path: Path) -> TrainingRecord:
    """The record of the weights at `path`, with their name on the hub if they came from there."""
    return training.model_copy(
        update={"downloaded_from": hub_origin(path) or training.downloaded_from}
    )


def is_checkpoint(path: Path) -> bool:
    try:
        Checkpoint.read(path)
    except ForeignCheckpointError:
        return False
    return True


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Always make a copy, because safetensors refuses tied weights, which share their memory."""
    dtype = dtype if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to("cpu", dtype, copy=True).contiguous()


def mean_weights(checkpoints: Sequence[Checkpoint]) -> dict[str, Tensor]:
    """The mean weights of checkpoints of one architecture. Integer tensors come from the first."""
    return {
        key: torch.stack([checkpoint.weights[key] for checkpoint in checkpoints]).mean(0)
        if first.is_floating_point() or first.is_complex()
        else first
        for key, first in checkpoints[0].weights.items()
    }
