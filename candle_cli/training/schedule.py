"""Stages laid out on one line of steps. Everything here follows from the step number alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from candle_cli.training.recipe import Stage


@dataclass(frozen=True)
class ScheduledStage:
    """A stage, and where it lies in the run."""

    stage: Stage
    steps: range
    first_sample: int

    def samples(self, step: int) -> range:
        """The numbers of the samples that this step trains on."""
        first = self.first_sample + (step - self.steps.start) * self.stage.batch
        return range(first, first + self.stage.batch)

    def rates(self, step: int) -> dict[str, float]:
        """The learning rate of each part of the model."""
        rate, own = self.rate(step), self.stage.refiner_rate
        return {"backbone": rate, "refiner": rate * own / self.stage.rate if own else rate}

    def rate(self, step: int) -> float:
        stage, done = self.stage, step - self.steps.start
        warmed = min(1.0, (done + 1) / (stage.warmup_steps + 1))
        if stage.schedule == "constant":
            return warmed * stage.rate
        left = (1 + math.cos(math.pi * done / len(self.steps))) / 2
        return warmed * (stage.final_rate + (stage.rate - stage.final_rate) * left)


def schedule_stages(stages: Sequence[Stage], pair_count: int) -> list[ScheduledStage]:
    scheduled = []
    step = sample = 0
    for stage in stages:
        length = stage.steps or math.ceil((stage.epochs or 0) * pair_count / stage.batch)
        scheduled.append(ScheduledStage(stage, range(step, step + length), sample))
        step, sample = step + length, sample + length * stage.batch
    return scheduled
