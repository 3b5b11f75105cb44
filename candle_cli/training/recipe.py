"""A recipe: everything that decides a training run, apart from the data."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from candle_cli.data.layouts import VALIDATION_SHARE
from candle_cli.errors import CandleError
from candle_cli.metrics.lookup import canonical_name
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.settings import Settings, Stored, unset_by
from candle_cli.synthetic.lamps import LightMix
from candle_cli.training.losses import LossConfig
from candle_cli.training.optimisers import OptimiserConfig
from candle_cli.training.recipe_documents import FORMAT_VERSION

MAX_STEPS = 10**10
MAX_EPOCHS = 10**6
MAX_BATCH = 65_536


def _metric_name(name: str) -> str:
    try:
        return canonical_name(name)
    except CandleError as error:
        raise ValueError(str(error)) from None


MetricName = Annotated[str, AfterValidator(_metric_name)]


class DataConfig(Settings):
    weights: tuple[PositiveFloat, ...] = ()
    """Each data set's share of the samples. By default, its share of the pairs."""
    validation_share: float = Field(default=VALIDATION_SHARE, ge=0, lt=1)
    """The share of scenes to hold out from a set with no validation split. 0 trains on all."""
    augment: Literal["d4", "flips", "none"] = "d4"
    """Flips and quarter-turns, flips alone, or neither."""
    context: Literal["crop", "whole"] = "crop"
    """What the encoder sees of a pair: the crop, or the whole image, as in inference."""
    relight: Annotated[LightMix | None, unset_by(False)] = None
    """Make the inputs on the fly, by lighting white-lit photos, pairs or shots."""
    colourful: float = Field(default=0.0, ge=0, le=1)
    """The share of relit training samples that take the more colourful of two scenes."""
    relit_validation: int = Field(default=128, ge=1, le=10**6)
    """How many relit samples each data set gives to validation."""
    extra: bool | None = None
    """Whether the challenge would call this extra data, where that cannot be told."""


class Stage(Settings):
    name: str = Field(min_length=1)
    crop: int = Field(ge=16)
    epochs: float | None = Field(default=None, gt=0, le=MAX_EPOCHS)
    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    """Takes the place of `epochs`."""
    batch: int = Field(default=4, ge=1, le=MAX_BATCH)
    """Samples in one optimiser step, over all devices."""
    micro_batch: Annotated[PositiveInt | None, unset_by("auto")] = None
    """Samples in one forward pass. By default, as many as fit in memory."""
    accumulate: Annotated[PositiveInt | None, unset_by("auto")] = None
    """Instead, the number of passes that each device's share of the batch is split into."""
    checkpoint_activations: Annotated[bool | None, unset_by("auto")] = None
    """By default, only if one sample does not fit without it."""
    rate: PositiveFloat
    """The learning rate."""
    refiner_rate: PositiveFloat | None = None
    """The refiner's own learning rate, which follows the same schedule in proportion."""
    schedule: Literal["constant", "cosine"] = "cosine"
    final_rate: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    trains: Literal["backbone", "refiner", "both"] = "backbone"
    guided: bool = True
    """False leaves the encoder off, which D.O.G. allows and which is much faster."""
    grid: PositiveInt | None = None
    """Takes the place of `model.encoder.grid`. Fewer tokens make a small network's stage faster."""
    loss: LossConfig | None = None
    """Takes the place of the recipe's loss."""
    weights: tuple[NonNegativeFloat, ...] = ()
    """Takes the place of `data.weights`."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("a stage needs epochs or steps")
        if self.schedule == "cosine" and self.final_rate > self.rate:
            raise ValueError("final_rate is above rate")
        if self.weights and not any(self.weights):
            raise ValueError("weights needs a number above 0")
        return self


class Recipe(Stored):
    format_version: int = FORMAT_VERSION
    name: str = "custom"
    seed: int = Field(default=0, ge=0, lt=2**64)
    model: ModelConfig = ModelConfig()
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    optimiser: OptimiserConfig = OptimiserConfig()
    stages: tuple[Stage, ...] = Field(min_length=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    ema: float = Field(default=0.0, ge=0, lt=1)
    """The decay of the weights' moving average; 0 for none."""
    average_best: NonNegativeInt = 0
    """Also write the mean of this many best checkpoints."""
    metrics: tuple[MetricName, ...] = ("psnr", "ssim", "colour")
    """What validation measures, beside PSNR, SSIM and `best_metric`."""
    best_metric: MetricName = "psnr"
    """What chooses the best checkpoint, on the first data set."""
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
