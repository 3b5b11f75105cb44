"""Which samples and learning rate each step gets. Both follow from the step number alone."""

import math
from dataclasses import dataclass

from candle_cli.training.recipe import Recipe, Stage


@dataclass(frozen=True)
class MemoryPlan:
    """How one device runs its part of a stage's batch. `memory.py` chooses it."""

    micro_batch: int
    checkpoint_activations: bool
    gigabytes: float | None = None
    """The peak memory on one device, in GiB. None if it is not known."""


@dataclass(frozen=True)
class ScheduledStage:
    """A stage and its place in the run. Steps and samples are numbered from the run's start."""

    stage: Stage
    steps: range
    first_sample: int
    crops_per_image: int = 1
    """The recipe's number, or fewer if the stage would otherwise end before it drew every pair."""

    def samples(self, step: int) -> range:
        """The numbers of the samples that this step trains on."""
        first = self.first_sample + (step - self.steps.start) * self.stage.batch
        return range(first, first + self.stage.batch)

    def lr(self, step: int) -> float:
        """The learning rate: a linear warm-up times a constant or a cosine decay."""
        stage, done = self.stage, step - self.steps.start
        warmup = min(1.0, (done + 1) / (stage.warmup_steps + 1))
        if stage.schedule == "constant":
            return warmup * stage.rate
        decay = (1 + math.cos(math.pi * done / len(self.steps))) / 2
        return warmup * (stage.final_rate + (stage.rate - stage.final_rate) * decay)

    def lrs(self, step: int) -> dict[str, float]:
        """The learning rate of each part of the model."""
        lr, refiner_peak = self.lr(step), self.stage.refiner_rate
        refiner_lr = lr * refiner_peak / self.stage.rate if refiner_peak else lr
        return {"backbone": lr, "refiner": refiner_lr}


def schedule_stages(recipe: Recipe, pair_count: int) -> list[ScheduledStage]:
    scheduled = []
    step = sample = 0
    for stage in recipe.stages:
        length = stage.steps or math.ceil((stage.epochs or 0) * pair_count / stage.batch)
        crops = min(recipe.crops_per_image(stage), max(1, length * stage.batch // pair_count))
        scheduled.append(ScheduledStage(stage, range(step, step + length), sample, crops))
        step, sample = step + length, sample + length * stage.batch
    return scheduled
