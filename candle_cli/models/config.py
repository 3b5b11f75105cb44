"""All that is needed to rebuild a model, apart from its weights."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from candle_cli.encoders.dino import Encoder, EncoderConfig
from candle_cli.encoders.geometry import DepthConfig
from candle_cli.models.candle.network import CandleConfig
from candle_cli.models.model import Model, NetworkConfig
from candle_cli.models.nafnet import NafNetConfig
from candle_cli.runtime.schema import Settings


class ModelConfig(Settings):
    network: Annotated[NetworkConfig, Field(discriminator="kind")] = CandleConfig()
    refiner: NafNetConfig | None = None
    encoder: EncoderConfig = EncoderConfig()
    depth: DepthConfig = DepthConfig()
    working_size: tuple[PositiveInt, PositiveInt] = (1024, 768)
    """Training resizes images to this. Inference keeps their shape, and matches its area."""
    tile: PositiveInt = 512
    """The default tile: the crop size that the model was trained on."""

    @field_validator("network", mode="before")
    @classmethod
    def _default_kind(cls, network: Any) -> Any:
        return {"kind": "candle", **network} if isinstance(network, dict) else network

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if min(self.working_size) < 16:
            raise ValueError("working_size must be at least 16 pixels a side")
        return self

    @property
    def uses_encoder(self) -> bool:
        return self.network.semantic_layers > 0

    @property
    def used_depth(self) -> DepthConfig | None:
        return self.depth if self.network.geometry == "depth" else None

    def load_encoder(self) -> Encoder | None:
        return Encoder.load(self.encoder) if self.uses_encoder else None

    def build(self, encoder: Encoder | None) -> Model:
        return Model(self.network, self.refiner, encoder.width if encoder else 0)
