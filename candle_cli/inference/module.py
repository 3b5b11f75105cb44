"""A checkpoint as an ordinary `nn.Module`, for `candle_cli.module`."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.checkpoints.local_files import without_paths
from candle_cli.encoders.dino import Encoder
from candle_cli.errors import CandleError
from candle_cli.imaging.shifts import SHIFTS
from candle_cli.imaging.sizes import Size, size_within_area
from candle_cli.imaging.tensors import CPU, to_image, to_tensor
from candle_cli.inference.guided import ColorMap
from candle_cli.models.config import ModelConfig
from candle_cli.models.inference_model import GeometrySource
from candle_cli.models.members import Member, current_members
from candle_cli.models.model import Model
from candle_cli.models.priors import Priors


class RestoringModule(nn.Module):
    """Maps B×3×H×W in [0, 1] to the same shape, with gradients. The result is not clamped.

    As in guided mode, an image larger than `working_size` is restored at that size, and the change
    is applied to all its pixels. With a `working_size` of None, the network sees any image whole.
    """

    def __init__(self, config: ModelConfig, model: Model, encoder: Encoder | None) -> None:
        super().__init__()
        self.backbone, self.refiner = model.backbone, model.refiner
        self.dino = encoder
        """The pretrained encoder. It is frozen, but passes gradients on to the image."""
        self.working_size: Size | None = config.resize_to
        self._runners, self._geometry, self._depth = model.runners, config.geometry, config.depth
        self._tiles, self._tta = config.procedure.tiles, config.tta
        self.eval()

    def forward(self, image: Tensor, geometry: Tensor | None = None) -> Tensor:
        """`geometry` is for a model that takes depth or normals, as `Priors` describes it."""
        if image.ndim != 4 or image.shape[1] != 3 or not image.is_floating_point():
            raise CandleError(
                f"expected B×3×H×W floats from 0 to 1, and got {image.dtype} in the shape "
                f"{tuple(image.shape)}"
            )
        size = int(image.shape[3]), int(image.shape[2])
        if not self.working_size or (smaller := size_within_area(size, self.working_size)) == size:
            return self._restore(image, geometry).contiguous()
        before = _shrink(image, smaller)
        color_map = ColorMap.fit(before, self._restore(before, geometry).clamp(0, 1))
        return color_map.apply_with_gradients(image).contiguous()

    def _restore(self, image: Tensor, geometry: Tensor | None) -> Tensor:
        if self._tta == "none" or self.training:
            return self._without_tta(image, geometry)
        results = []
        for shift in SHIFTS:
            maps = None if geometry is None else shift.apply(geometry)
            results.append(shift.undo(self._without_tta(shift.apply(image), maps)))
        return torch.stack(results).mean(0)

    def _without_tta(self, image: Tensor, geometry: Tensor | None) -> Tensor:
        if self._tiles and not self.training:
            return self._tiles.restore(lambda tiles: self._in_one_pass(tiles, None), image)
        return self._in_one_pass(image, geometry)

    def _in_one_pass(self, image: Tensor, geometry: Tensor | None) -> Tensor:
        if geometry is None and self._geometry != "none":
            geometry = self._estimate_geometry(image)
        priors = Priors(self.dino(image) if self.dino else (), geometry, image)
        restored, _ = self._runners["backbone"](self.backbone, image, priors)
        if self.refiner is not None:
            restored, _ = self._runners["refiner"](self.refiner, restored, priors)
        return restored

    def _estimate_geometry(self, images: Tensor) -> Tensor:
        if self._geometry == "normals":
            raise CandleError("this model is guided by normal maps; pass them as geometry=")
        maps = (self._depth_source(to_image(each[None].detach()), None) for each in images)
        return torch.cat([to_tensor(each, images.device) for each in maps if each is not None])

    @cached_property
    def _depth_source(self) -> GeometrySource:
        device = next(self.parameters()).device
        return GeometrySource("depth", self._depth, device, has_maps=False)


def _shrink(image: Tensor, size: Size) -> Tensor:
    """Average over areas, as inference does. torch's own modes round the areas to whole pixels."""

    def shares(new: int, old: int) -> Tensor:
        edges = torch.arange(new + 1, device=image.device)[:, None] * (old / new)
        covered = (edges - torch.arange(old, device=image.device)).clamp(0, 1)
        return (covered[1:] - covered[:-1]) * (new / old)

    with torch.autocast(image.device.type, enabled=False):
        return shares(size[1], image.shape[2]) @ image.float() @ shares(size[0], image.shape[3]).T


def build_module(open_weights: Callable[[], Checkpoint]) -> RestoringModule:
    """The weights are not opened if the caller is a network whose own checkpoint holds them."""
    members = current_members()
    if member := members.next_stored():
        config = ModelConfig.parse(member.model, "a member of the network")
        encoder = Encoder.untrained(config.encoder) if config.uses_encoder else None
        module = RestoringModule(config, config.build(encoder), encoder)
    else:
        checkpoint = open_weights()
        module = RestoringModule(checkpoint.config, *checkpoint.build_networks(CPU))
        member = _as_member(checkpoint, module)
    members.add(member, module)
    return module


def _as_member(checkpoint: Checkpoint, module: RestoringModule) -> Member | None:
    """None if the `model` table alone cannot give the same architecture again."""
    config, plain = checkpoint.config, checkpoint.config.meta_encoder()
    if config.is_foreign or config.used_depth:
        return None
    if plain and module.dino and plain.state_dict().keys() != module.dino.state_dict().keys():
        return None
    return Member(sha256=checkpoint.sha256, model=without_paths(config.document()))
