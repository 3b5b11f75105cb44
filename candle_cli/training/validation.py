"""Scoring the weights on each data set's held-out examples, beside doing nothing."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.imaging.images import Image, shrink
from candle_cli.metrics.lookup import find_metric, find_metrics
from candle_cli.metrics.metric import Metric
from candle_cli.metrics.on_device import ON_DEVICE
from candle_cli.runtime.parallel import map_ahead
from candle_cli.training.batches import as_batch
from candle_cli.training.sources import Source
from candle_cli.training.step import TrainingStep

SHOWN = 6

Scores = dict[str, float]


@dataclass(frozen=True)
class Validation:
    by_set: dict[str, Scores]
    """Each metric under its name, the inputs' under `input_` and its name, and `count`."""
    pictures: list[list[Image]]
    """A few rows of input, result and truth."""

    @property
    def scores(self) -> Scores:
        """The first set's keys stand alone. Those of the others follow their set's name."""
        return {
            f"{name}/{key}" if number else key: value
            for number, (name, scores) in enumerate(self.by_set.items())
            for key, value in scores.items()
        }


class Validator:
    def __init__(
        self, step: TrainingStep, sets: Mapping[str, Source], metric_weights: Path | None = None
    ) -> None:
        self.step, self.sets, recipe = step, sets, step.recipe
        wanted = ["psnr", "ssim", *recipe.metrics, recipe.best_metric]
        self.metrics = find_metrics(wanted, weights=metric_weights, device=str(step.device))
        self.best_metric = self.metrics[find_metric(recipe.best_metric).name]
        self._inputs: dict[str, Scores] = {}
        for metric in self.metrics.values():
            if not metric.per_image:
                raise CandleError(
                    f"validation scores image by image, so it cannot use {metric.name}"
                )
            metric.load()
        for source in list(sets.values())[:1]:  # A user's metric should fail now, if at all.
            batch = as_batch(source.whole(0), step.device)
            self._measure(_as_bytes(batch["input"]), _as_bytes(batch["gt"]))

    def __call__(self) -> Validation:
        by_set, pictures = {}, []
        for name, source in self.sets.items():
            by_set[name], shown = self._score(name, source, max(2, SHOWN // len(self.sets)))
            pictures += shown
        return Validation(by_set, pictures)

    def describe(self, scores: Scores) -> str:
        return ", ".join(
            f"{metric.title} {metric.show(scores[name])} "
            f"(input {metric.show(scores[f'input_{name}'])})"
            for name, metric in self.metrics.items()
        )

    def _score(self, name: str, source: Source, shown: int) -> tuple[Scores, list[list[Image]]]:
        """Each process takes every n-th example, with no padding, so that each counts once."""
        cluster, pictures = self.step.cluster, []
        mine = range(cluster.rank, len(source), cluster.size)
        to_show = mine[:: max(1, len(mine) // shown)][:shown]
        values = torch.zeros(2, len(source), len(self.metrics), dtype=torch.float64)
        with self.step.evaluating() as model:
            for index, example in zip(mine, map_ahead(source.whole, mine, 1), strict=True):
                batch = as_batch(example, self.step.device)
                restored = self.step.restore(model, batch)
                image, result, gt = map(_as_bytes, (batch["input"], restored, batch["gt"]))
                values[0, index] = self._measure(result, gt)
                if name not in self._inputs:
                    values[1, index] = self._measure(image, gt)
                if index in to_show:
                    pictures.append([shrink(_on_host(x), 384) for x in (image, result, gt)])
        results, inputs = (
            {
                key: metric.summarise(column)
                for (key, metric), column in zip(self.metrics.items(), table, strict=True)
            }
            for table in cluster.sum(values).mT.tolist()
        )
        inputs = self._inputs.setdefault(name, {f"input_{k}": value for k, value in inputs.items()})
        return results | inputs | {"count": len(source)}, pictures

    def _measure(self, result: Tensor, gt: Tensor) -> Tensor:
        values = ((_value(each, result, gt), each.ceiling) for each in self.metrics.values())
        capped = [value if math.isnan(value) else min(value, cap) for value, cap in values]
        return torch.tensor(capped, dtype=torch.float64)


def _as_bytes(batch: Tensor) -> Tensor:
    """The batch's one image, as an 8-bit file would hold it."""
    return (batch[0].nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)


def _on_host(image: Tensor) -> Image:
    return image.permute(1, 2, 0).contiguous().cpu().numpy()


def _value(metric: Metric, result: Tensor, gt: Tensor) -> float:
    if type(metric) in ON_DEVICE and not result.is_cpu and min(gt.shape[1:]) >= metric.min_side:
        return ON_DEVICE[type(metric)](result, gt).item()
    return metric(_on_host(result), _on_host(gt))
