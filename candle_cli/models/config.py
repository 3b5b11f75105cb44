"""All that is needed to rebuild a model, apart from its weights."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Discriminator, PositiveInt, Tag, field_validator, model_validator
from torch import Tensor

from candle_cli.encoders.depth import DepthConfig
from candle_cli.encoders.dino import Encoder, EncoderConfig
from candle_cli.imaging.sizes import Size
from candle_cli.models.baselines import BASELINES, BaselineConfig
from candle_cli.models.candle.network import CandleConfig
from candle_cli.models.densesr import DenseSRConfig
from candle_cli.models.external import OwnNetwork, SpandrelConfig
from candle_cli.models.model import Model
from candle_cli.models.nafnet import NafNetConfig
from candle_cli.runtime.settings import Settings, unset_by
from candle_cli.runtime.user_code import is_reference

MAX_WORKING_SIDE = 16_384
DEFAULT_WORKING_SIZE = (1024, 768)


def _kind_of(network: Any) -> str:
    kind = (
        network.get("kind", "candle") if isinstance(network, dict) else getattr(network, "kind", "")
    )
    if str(kind) in BASELINES:
        return "baseline"
    return "custom" if is_reference(str(kind)) else str(kind)


NetworkConfig = Annotated[
    Annotated[CandleConfig, Tag("candle")]
    | Annotated[DenseSRConfig, Tag("densesr")]
    | Annotated[NafNetConfig, Tag("nafnet")]
    | Annotated[SpandrelConfig, Tag("spandrel")]
    | Annotated[BaselineConfig, Tag("baseline")]
    | Annotated[OwnNetwork, Tag("custom")],
    Discriminator(
        _kind_of,
        custom_error_type="kind",
        custom_error_message="its kind must be candle, densesr, nafnet, spandrel or FILE.py:NAME",
    ),
]


class ModelConfig(Settings):
    network: NetworkConfig = CandleConfig()
    refiner: Annotated[NafNetConfig | None, unset_by(False)] = None
    encoder: EncoderConfig = EncoderConfig()
    depth: DepthConfig = DepthConfig()
    working_size: tuple[PositiveInt, PositiveInt] | Literal["native"] = DEFAULT_WORKING_SIZE
    """Training resizes images to this size, and inference downscales them to the same area.

    With `native`, the network sees images as they are.
    """
    tile: PositiveInt = 512
    """The default tile: the crop size that the model was trained on."""

    @field_validator("working_size", mode="before")
    @classmethod
    def _check_word(cls, size: Any) -> Any:
        if isinstance(size, str) and size != "native":
            raise ValueError('write it like [1024, 768], or write "native"')
        return size

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if not all(16 <= side <= MAX_WORKING_SIDE for side in self.resize_to or ()):
            raise ValueError(f"working_size must be 16 to {MAX_WORKING_SIDE:,} pixels a side")
        return self

    @property
    def resize_to(self) -> Size | None:
        """The working size, or None if it is native."""
        return None if self.working_size == "native" else self.working_size

    @property
    def uses_encoder(self) -> bool:
        return self.network.dino

    @property
    def is_foreign(self) -> bool:
        """Whether the network is the user's or spandrel's, so that candle can assume nothing."""
        return isinstance(self.network, OwnNetwork | SpandrelConfig)

    @property
    def used_depth(self) -> DepthConfig | None:
        return self.depth if self.network.geometry == "depth" else None

    def load_encoder(self) -> Encoder | None:
        return Encoder.load(self.encoder) if self.uses_encoder else None

    def meta_encoder(self) -> Encoder | None:
        """The encoder's architecture on the meta device, to count its cost without weights."""
        with torch.device("meta"):
            # Some timm releases make DINOv3's position periods on the CPU, whatever the default.
            return Encoder.untrained(self.encoder).to("meta") if self.uses_encoder else None

    @property
    def own_network(self) -> OwnNetwork | None:
        """The network, if its code is the user's."""
        return self.network if isinstance(self.network, OwnNetwork) else None

    @property
    def code_hashes(self) -> dict[str, str]:
        """The hash of each file of a user's network, by its name."""
        return self.own_network.files if self.own_network else {}

    def with_code(self, code: Sequence[str]) -> Self:
        """Let a user's network import its class from one of these files or modules."""
        own = self.own_network
        return self.model_copy(update={"network": own.with_code(code)}) if own else self

    def build(self, encoder: Encoder | None, weights: Mapping[str, Tensor] | None = None) -> Model:
        """Build the model. `weights` are not loaded: a spandrel network only reads its sizes."""
        backbone = self.network.build(encoder.width if encoder else 0, weights)
        return Model(backbone, self.refiner.build() if self.refiner else None, self.own_network)
