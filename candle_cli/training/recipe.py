"""A recipe: everything that decides a training run, apart from the data."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from candle_cli.data.layouts import VALIDATION_SHARE
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.schema import Settings, Stored
from candle_cli.synthetic.lamps import LightMix
from candle_cli.training.losses import LossConfig
from candle_cli.training.optimisers import OptimiserConfig


class DataConfig(Settings):
    weights: tuple[PositiveFloat, ...] = ()
    """Each data set's share of the samples. By default, its share of the pairs."""
    validation_share: float = Field(default=VALIDATION_SHARE, gt=0, lt=1)
    """The share of scenes to hold out from a data set that has no validation split."""
    relight: LightMix | None = None
    """Make the inputs on the fly, by lighting white-lit photos, pairs or shots."""
    colourful: float = Field(default=0.0, ge=0, le=1)
    """The share of relit training samples that take the more colourful of two scenes."""
    relit_validation: PositiveInt = 128
    """How many relit samples each data set gives to validation."""
    extra: bool | None = None
    """Whether the challenge would call this extra data, where that cannot be told."""


class Stage(Settings):
    name: str = Field(min_length=1)
    crop: int = Field(ge=16)
    epochs: PositiveFloat | None = None
    steps: PositiveInt | None = None
    """Takes the place of `epochs`."""
    batch: PositiveInt = 4
    """Samples in one optimiser step, over all devices."""
    accumulate: PositiveInt = 1
    """Split each device's share of the batch into this many passes, to save memory."""
    checkpoint_activations: bool = False
    rate: PositiveFloat
    schedule: Literal["constant", "cosine"] = "cosine"
    final_rate: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    trains: Literal["backbone", "refiner", "both"] = "backbone"
    guided: bool = True
    """False leaves the encoder off, which D.O.G. allows and which is much faster."""
    loss: LossConfig | None = None
    """Takes the place of the recipe's loss."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("a stage needs epochs or steps")
        if self.schedule == "cosine" and self.final_rate > self.rate:
            raise ValueError("final_rate is above rate")
        return self


class Recipe(Stored):
    name: str = "custom"
    seed: NonNegativeInt = 0
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    optimiser: OptimiserConfig = OptimiserConfig()
    stages: tuple[Stage, ...] = Field(min_length=1)
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    ema: float = Field(default=0.0, ge=0, lt=1)
    """The decay of the weights' moving average; 0 for none."""
    average_best: NonNegativeInt = 0
    """Also write the mean of this many best checkpoints."""
    validate_every: PositiveInt = 1000
    log_every: PositiveInt = 50

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        width, height = self.model.working_size
        for stage in self.stages:
            if stage.crop > min(width, height):
                raise ValueError(
                    f"stage {stage.name} crops {stage.crop} px from images of {width}×{height}; "
                    "lower its crop, or raise model.working_size"
                )
            if stage.trains != "backbone" and self.model.refiner is None:
                raise ValueError(
                    f"stage {stage.name} trains a refiner, but model.refiner is not set"
                )
            if self.loss_of(stage).lpips and stage.crop < 32:
                raise ValueError(f"stage {stage.name} needs a crop of at least 32 px for LPIPS")
            needs_encoder = (
                self.model.uses_encoder and getattr(self.model.network, "guidance", "") != "dog"
            )
            if not stage.guided and needs_encoder:
                raise ValueError(f"stage {stage.name} turns guidance off, which only dog allows")
        if self.data.relight and self.model.network.geometry != "none":
            raise ValueError("data.relight makes no geometry; write the pairs with candle synth")
        return self

    def loss_of(self, stage: Stage) -> LossConfig:
        return stage.loss or self.loss
