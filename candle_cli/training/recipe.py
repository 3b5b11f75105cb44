"""The recipe: every setting of a training run. `recipe_io.py` reads one from a file."""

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

from candle_cli.data.dataset import VALIDATION_SHARE
from candle_cli.errors import CandleError
from candle_cli.metrics.lookup import canonical_name
from candle_cli.models.config import ModelConfig
from candle_cli.runtime.settings import Settings, Stored, unset_by
from candle_cli.synthetic.lamps import LightMix
from candle_cli.training.augmentation import AugmentPart
from candle_cli.training.losses import LossConfig
from candle_cli.training.optimisers import OptimiserConfig

FORMAT_VERSION = 1
MAX_STEPS = 10**10
MAX_EPOCHS = 10**6
MAX_BATCH = 65_536
MAX_CROPS_PER_IMAGE = 64


def _metric_name(name: str) -> str:
    try:
        return canonical_name(name)
    except CandleError as error:
        raise ValueError(str(error)) from None


MetricName = Annotated[str, AfterValidator(_metric_name)]


class DataConfig(Settings):
    weights: tuple[PositiveFloat, ...] = ()
    """How often each data set is sampled. By default, in proportion to its number of pairs."""
    validation_share: float = Field(default=VALIDATION_SHARE, ge=0, lt=1)
    """The fraction of scenes to hold out, if a data set has no validation split. 0 for none."""
    augment: AugmentPart = AugmentPart(kind="d4")
    """Flips and 90° rotations (d4), flips, left-right flips (mirror), none, or the user's own."""
    jitter: float = Field(default=0.0, ge=0, le=1)
    """The fraction of pairs whose shadow strength, exposure, colours and gamma are varied."""
    context: Literal["crop", "whole"] = "crop"
    """Whether the encoder is given the crop, or the whole image as in inference."""
    crops_per_image: int = Field(default=1, ge=1, le=MAX_CROPS_PER_IMAGE)
    """The most crops to take from an image each time that it is decoded and encoded."""
    token_cache: float = Field(default=0.0, ge=0, le=10**6)
    """GiB of each machine's memory for keeping whole images' tokens from epoch to epoch."""
    token_mixing: float = Field(default=0.0, ge=0, le=1)
    """How far, at most, each image's mean token is moved towards that of another image."""
    relight: Annotated[LightMix | None, unset_by(False)] = None
    """Make the inputs during training, by putting white-lit images under synthetic lamps."""
    colourful: float = Field(default=0.0, ge=0, le=1)
    """The fraction of relit samples for which two scenes are drawn and the more colourful kept."""
    relit_validation: int = Field(default=128, ge=1, le=10**6)
    """The number of relit validation samples for each data set."""
    extra: bool | None = None
    """Whether this is extra data under the challenge's rules, if candle cannot know."""


class Stage(Settings):
    name: str = Field(min_length=1)
    crop: int = Field(ge=16)
    epochs: float | None = Field(default=None, gt=0, le=MAX_EPOCHS)
    steps: int | None = Field(default=None, ge=1, le=MAX_STEPS)
    """Overrides `epochs`."""
    batch: int = Field(default=4, ge=1, le=MAX_BATCH)
    """Samples in one optimiser step, over all devices."""
    micro_batch: Annotated[PositiveInt | None, unset_by("auto")] = None
    """Samples in one forward pass. By default, as many as fit in memory."""
    accumulate: Annotated[PositiveInt | None, unset_by("auto")] = None
    """An alternative to `micro_batch`: the number of micro-batches in a step, on each device."""
    checkpoint_activations: Annotated[bool | None, unset_by("auto")] = None
    """By default, activations are checkpointed only if one sample does not fit otherwise."""
    rate: PositiveFloat
    """The learning rate. Recipes may write `lr`."""
    refiner_rate: PositiveFloat | None = None
    """The refiner's own learning rate, which follows the same schedule in proportion."""
    schedule: Literal["constant", "cosine"] = "cosine"
    final_rate: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt = 0
    trains: Literal["backbone", "refiner", "both"] = "backbone"
    freeze: tuple[str, ...] = ()
    """The prefixes of parameters that stay fixed, although `trains` includes them."""
    guided: bool = True
    """False trains without the encoder, which is much faster. The network must allow it."""
    grid: PositiveInt | None = None
    """Overrides `model.encoder.grid`. With a small network, fewer tokens make a stage faster."""
    loss: LossConfig | None = None
    """Overrides the recipe's `loss`."""
    weights: tuple[NonNegativeFloat, ...] = ()
    """Overrides `data.weights`."""
    crops_per_image: int | None = Field(default=None, ge=1, le=MAX_CROPS_PER_IMAGE)
    """Overrides `data.crops_per_image`."""

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.epochs is None and self.steps is None:
            raise ValueError("a stage needs epochs or steps")
        if self.schedule == "cosine" and self.final_rate > self.rate:
            raise ValueError("the final learning rate (final_lr) is above the learning rate (lr)")
        if self.weights and not any(self.weights):
            raise ValueError("weights needs a number above 0")
        return self


class Recipe(Stored):
    format_version: int = FORMAT_VERSION
    name: str = "custom"
    seed: int = Field(default=0, ge=0, lt=2**64)
    model: ModelConfig = ModelConfig()
    fresh: tuple[str, ...] = ()
    """The prefixes of parameters that start anew, and are not loaded from `--init`."""
    data: DataConfig = DataConfig()
    loss: LossConfig = LossConfig()
    optimiser: OptimiserConfig = OptimiserConfig()
    stages: tuple[Stage, ...] = Field(min_length=1)
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    ema: float = Field(default=0.0, ge=0, lt=1)
    """The decay of the exponential moving average (EMA) of the weights. 0 turns it off."""
    freeze_statistics: Annotated[bool | None, unset_by("auto")] = None
    """Whether BatchNorm keeps its running statistics. By default it does with `--init`."""
    average_best: NonNegativeInt = 0
    """After training, also save the mean of this many of the best checkpoints."""
    metrics: tuple[MetricName, ...] = ("psnr", "ssim", "colour")
    """The validation metrics. PSNR, SSIM and `best_metric` are always measured."""
    best_metric: MetricName = "psnr"
    """The best checkpoint is the one with the best value of this, on the first data set."""
    validate_every: PositiveInt = 1000
    log_every: PositiveInt = 50

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        size = self.model.resize_to
        for stage in self.stages:
            if size and stage.crop > min(size):
                raise ValueError(
                    f"stage {stage.name} crops {stage.crop} px from images of "
                    f"{size[0]}×{size[1]}; lower its crop, or raise model.working_size"
                )
            if stage.trains != "backbone" and self.model.refiner is None:
                raise ValueError(
                    f"stage {stage.name} trains a refiner, but model.refiner is not set"
                )
            if "lpips" in self.loss_of(stage).terms and stage.crop < 32:
                raise ValueError(f"stage {stage.name} needs a crop of at least 32 px for LPIPS")
        if self.data.relight and self.model.geometry != "none":
            raise ValueError("data.relight makes no depth or normal maps; use candle synth first")
        if self.data.relight and not size:
            raise ValueError("data.relight needs a model.working_size other than native")
        return self

    def crops_per_image(self, stage: Stage) -> int:
        return stage.crops_per_image or self.data.crops_per_image

    def loss_of(self, stage: Stage) -> LossConfig:
        return stage.loss or self.loss
