"""From a checkpoint or a module to something that runs on photos."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import torch
from torch import nn

from candle_cli.checkpoints.bundled import find_weights
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.checkpoints.loading import open_checkpoint
from candle_cli.checkpoints.local_files import depth_folder
from candle_cli.encoders.dino import Encoder
from candle_cli.encoders.geometry import (
    DepthConfig,
    DepthEstimator,
    geometry_from_depth,
    read_geometry,
)
from candle_cli.encoders.locations import content_hash
from candle_cli.errors import CandleError
from candle_cli.imaging.images import Image, size_of
from candle_cli.inference.pipeline import GeometrySource, Pipeline
from candle_cli.inference.restorer import BorrowedRestorer, NetworkRestorer
from candle_cli.inference.settings import InferenceSettings
from candle_cli.models.config import ModelConfig
from candle_cli.models.custom import BuiltNetwork, CustomConfig
from candle_cli.models.model import Model
from candle_cli.runtime.code_files import CodeFiles
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import file_hash
from candle_cli.storage.records import Provenance


@dataclass(frozen=True)
class Weights:
    """An opened checkpoint and its file. It is not yet on a device."""

    path: Path
    sha256: str
    checkpoint: Checkpoint
    code: tuple[str, ...] = ()
    """The user's files and modules, if the network is their own."""

    @classmethod
    def open(
        cls,
        name: str | Path | None,
        encoder_weights: Path | None = None,
        depth_model: str | None = None,
        code: Sequence[str] = (),
        progress: Progress = SILENT,
    ) -> "Weights":
        path = find_weights(name)
        checkpoint = open_checkpoint(path, encoder_weights, depth_model, progress=progress)
        config = checkpoint.config.with_code(code)  # Missing code is named before any work.
        used = tuple(code) if isinstance(config.network, CustomConfig) else ()
        return cls(path, file_hash(path), replace(checkpoint, config=config), used)

    @property
    def sources(self) -> dict[str, str]:
        """What else decides the results: the hash or name of each part that is not the default."""
        config, sources = self.checkpoint.config, {}
        if config.uses_encoder and config.encoder.file:
            sources["encoder"] = _identify(config.encoder.file)
        if config.used_depth and config.depth.model != DepthConfig().model:
            folder = depth_folder(config.depth.model)
            sources["depth_model"] = _identify(folder) if folder else config.depth.model
        if self.code:
            sources["code"] = " ".join(sorted(CodeFiles.of(self.code).hashes().values()))
        return sources

    @property
    def provenance(self) -> Provenance:
        return Provenance.of([self.checkpoint.training])

    @property
    def geometry(self) -> str:
        """depth, normals or none."""
        return self.checkpoint.config.network.geometry

    def pipeline(
        self,
        settings: InferenceSettings,
        device: torch.device,
        *,
        has_maps: bool = False,
        compiled: bool = False,
    ) -> Pipeline:
        config = self.checkpoint.config
        geometry = _geometry_source(self.geometry, config.depth, device, has_maps=has_maps)
        encoder = config.load_encoder()
        model = self.checkpoint.build(encoder).to(device)
        if compiled:
            model.compile()
        network = NetworkRestorer(model, encoder.to(device) if encoder else None)
        return Pipeline(network, config.working_size, config.tile, settings, device, geometry)


def module_pipeline(
    module: nn.Module,
    config: ModelConfig,
    settings: InferenceSettings,
    device: torch.device,
) -> Pipeline:
    """Run `module` itself, and no copy. `config` gives all but the network."""
    spec = BuiltNetwork(module)
    has_maps = spec.geometry == "normals"  # They can only come with each call.
    geometry = _geometry_source(spec.geometry, config.depth, device, has_maps=has_maps)
    encoder = Encoder.load(config.encoder).to(device) if spec.dino else None
    model = Model(spec, None, encoder.width if encoder else 0).to(device)
    network = BorrowedRestorer(model, encoder)
    return Pipeline(network, config.working_size, config.tile, settings, device, geometry)


def _identify(path: Path) -> str:
    return content_hash(path) if path.exists() else "absent"


def _geometry_source(
    kind: str, depth: DepthConfig, device: torch.device, *, has_maps: bool
) -> GeometrySource | None:
    if kind == "none":
        return None
    if kind == "normals" and not has_maps:
        raise CandleError("this model is guided by normal maps; name their folder with --maps")
    estimator = cache(lambda: DepthEstimator(depth.model, device))
    if not has_maps:
        estimator()  # A missing model is found now, and not at the first image.

    def geometry(overview: Image, map_file: Path | None) -> Image:
        if map_file:
            return read_geometry(map_file, size_of(overview), depth if kind == "depth" else None)
        if kind == "normals":
            raise CandleError("this model is guided by normal maps; give the image's as map_file=")
        return geometry_from_depth(estimator()(overview), upstream_quirks=depth.upstream_quirks)

    return geometry
