"""A model that is ready for inference: its network, encoder and depth model, on one device."""

from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.encoders.depth import (
    DepthConfig,
    DepthEstimator,
    geometry_from_depth,
    read_geometry,
)
from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, size_of
from candle_cli.models.config import ModelConfig
from candle_cli.models.contract import declared_needs, eval_mode
from candle_cli.models.external import FOREIGN
from candle_cli.models.model import Model
from candle_cli.models.priors import Priors
from candle_cli.runtime.seeds import seeded


class GeometrySource:
    """Gives an image's normals and points, from its map file or else from the depth model."""

    def __init__(
        self,
        kind: str,
        depth: DepthConfig,
        device: torch.device,
        *,
        has_maps: bool,
        normals: str = "xyz",
    ) -> None:
        self._kind, self._depth, self._normals = kind, depth, normals
        self._estimator = cache(lambda: DepthEstimator(depth.model, device))
        if kind == "normals" and not has_maps:
            raise CandleError("this model is guided by normal maps; name their folder with --maps")
        if kind == "depth" and not has_maps:
            self._estimator()  # Report a missing depth model now, and not at the first image.

    def __call__(self, image: Image, map_file: Path | None) -> Image | None:
        """An array of the image's size, or None if the network takes no geometry."""
        if self._kind == "none":
            return None
        if map_file:
            depth = self._depth if self._kind == "depth" else None
            return read_geometry(map_file, size_of(image), depth, self._normals)
        if self._kind == "normals":
            raise CandleError("this model is guided by normal maps; give the image's as map_file=")
        return geometry_from_depth(
            self._estimator()(image), upstream_quirks=self._depth.upstream_quirks
        )


class InferenceModel:
    """What `Pipeline` runs. It follows the `Restorer` protocol.

    The network and the encoder are moved to `device`. `config` gives the working size and the tile.
    """

    def __init__(
        self,
        config: ModelConfig,
        network: Model,
        encoder: Encoder | None,
        device: torch.device,
        geometry: GeometrySource | None = None,
    ) -> None:
        self.working_size, self.tile, self.device = config.working_size, config.tile, device
        self.network = network.to(device)
        self.encoder = encoder.to(device) if encoder else None
        self.geometry = geometry
        self.procedure, self.tta = config.procedure, config.tta
        self.is_trained_here = False
        """Whether candle trained it. If so, small images were enlarged to the working size."""
        self.is_foreign, self._is_borrowed = config.is_foreign, False

    @classmethod
    def from_module(
        cls, module: nn.Module, config: ModelConfig, device: torch.device
    ) -> "InferenceModel":
        """Run the user's `module` itself, and not a copy. `config.network` is not used."""
        needs = declared_needs(module)
        has_maps = needs["geometry"] == "normals"  # Normal maps can only come with each call.
        geometry = GeometrySource(needs["geometry"], config.depth, device, has_maps=has_maps)
        encoder = Encoder.load(config.encoder) if needs["dino"] else None
        model = cls(config, Model(module), encoder, device, geometry)
        model.is_foreign = model._is_borrowed = True
        model.procedure = FOREIGN
        return model

    def prepare(self, downscaled: Tensor, geometry: Tensor | None) -> Priors:
        seen = downscaled
        if (size := self.procedure.encoder_size) and not self.is_trained_here:
            seen = F.interpolate(seen, size[::-1], mode="bicubic", antialias=True).clamp(0, 1)
        return Priors(self.encoder(seen) if self.encoder else (), geometry, downscaled)

    def restore(self, regions: Tensor, windows: Tensor | None, context: Priors) -> Tensor:
        with ExitStack() as stack:
            if self.is_foreign:  # Some networks draw random numbers in eval mode too.
                stack.enter_context(seeded(0, self.device))
            if self._is_borrowed:  # The user may still be training it.
                stack.enter_context(eval_mode(self.network))
            return self.network(regions, replace(context, windows=windows))
