"""From a name or a file to something that runs on photos."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from candle_cli.checkpoints.bundled import find_weights
from candle_cli.checkpoints.loading import open_checkpoint
from candle_cli.checkpoints.store import Checkpoint, ForeignCheckpointError
from candle_cli.encoders.geometry import DepthEstimator, geometry_from_depth, read_geometry
from candle_cli.errors import CandleError
from candle_cli.imaging.images import Image, size_of
from candle_cli.inference.pipeline import GeometrySource, Pipeline
from candle_cli.inference.restorer import NetworkRestorer
from candle_cli.inference.settings import InferenceSettings
from candle_cli.inference.third_party import SpandrelRestorer
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.files import file_hash
from candle_cli.runtime.records import Provenance


@dataclass(frozen=True)
class Weights:
    """A weights file that has been opened and understood, and is not yet on a device."""

    path: Path
    sha256: str
    checkpoint: Checkpoint | None
    """None for a third party's network."""

    @classmethod
    def open(
        cls,
        name: str | Path | None,
        encoder_file: Path | None = None,
        depth_model: str | None = None,
    ) -> "Weights":
        path = find_weights(name)
        try:
            checkpoint = open_checkpoint(path).relocated(encoder_file, depth_model)
        except ForeignCheckpointError:
            return cls(path, file_hash(path), None)
        return cls(path, file_hash(path), checkpoint)

    @property
    def provenance(self) -> Provenance:
        return Provenance.of([self.checkpoint.training if self.checkpoint else Provenance()])

    @property
    def geometry(self) -> str:
        """depth, normals or none."""
        return self.checkpoint.config.network.geometry if self.checkpoint else "none"

    def pipeline(
        self,
        settings: InferenceSettings,
        device: torch.device,
        *,
        has_maps: bool = False,
        compiled: bool = False,
    ) -> Pipeline:
        if self.checkpoint is None:
            usual = ModelConfig()  # The file does not say what it was trained on.
            restorer = SpandrelRestorer.load(self.path, device)
            return Pipeline(restorer, usual.working_size, usual.tile, settings, device)
        config = self.checkpoint.config
        geometry = _geometry_source(config, device, has_maps=has_maps)
        encoder = config.load_encoder()
        model = self.checkpoint.build(encoder).to(device)
        if compiled:
            model.compile()
        network = NetworkRestorer(model, encoder.to(device) if encoder else None)
        return Pipeline(network, config.working_size, config.tile, settings, device, geometry)


def _geometry_source(
    config: ModelConfig, device: torch.device, *, has_maps: bool
) -> GeometrySource | None:
    if config.network.geometry == "none":
        return None
    if config.network.geometry == "normals" and not has_maps:
        raise CandleError("this model is guided by normal maps; name their folder with --maps")
    estimator = cache(lambda: DepthEstimator(config.depth.model, device))
    if not has_maps:
        estimator()  # A missing model is found now, and not at the first image.

    def geometry(overview: Image, map_file: Path | None) -> Image:
        if map_file:
            return read_geometry(map_file, size_of(overview), config.used_depth)
        return geometry_from_depth(
            estimator()(overview), upstream_quirks=config.depth.upstream_quirks
        )

    return geometry
