"""Scoring the model on each data set's validation images, with the unchanged inputs as baseline."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, shrink
from candle_cli.metrics.lookup import find_metric, find_metrics
from candle_cli.metrics.metric import Metric
from candle_cli.metrics.torch_metrics import ON_DEVICE
from candle_cli.runtime.parallel import map_ahead
from candle_cli.training.batches import Batch, as_batch
from candle_cli.training.distributed import ProcessGroup
from candle_cli.training.recipe import Recipe
from candle_cli.training.sources import Source

SAMPLE_ROWS = 6
"""The rows of samples.png, over all data sets."""


@dataclass(frozen=True)
class ValidationResult:
    by_set: dict[str, dict[str, float]]
    """Each data set's scores, such as `psnr`, `input_psnr` and `count`."""
    samples: list[list[Image]]
    """A few rows of input, result and ground truth."""

    @property
    def scores(self) -> dict[str, float]:
        """All scores in one dict: `psnr` for the first data set, and `NAME/psnr` for the others."""
        return {
            f"{name}/{key}" if number else key: value
            for number, (name, scores) in enumerate(self.by_set.items())
            for key, value in scores.items()
        }


class Validator:
    """`restore` maps a batch to the restored images."""

    def __init__(
        self,
        restore: Callable[[Batch], Tensor],
        sets: Mapping[str, Source],
        recipe: Recipe,
        group: ProcessGroup,
        metric_weights: Path | None = None,
    ) -> None:
        self.restore, self.sets, self.group = restore, sets, group
        names = ["psnr", "ssim", *recipe.metrics, recipe.best_metric]
        self.metrics = find_metrics(names, weights=metric_weights, device=str(group.device))
        self.best_metric = self.metrics[find_metric(recipe.best_metric).name]
        self._input_scores: dict[str, dict[str, float]] = {}
        for metric in self.metrics.values():
            if not metric.per_image:
                raise CandleError(
                    f"validation scores one image at a time, so it cannot use {metric.name}"
                )
            metric.load()
        if sets:  # Score one image, so that a faulty metric of the user's fails before step 1.
            batch = as_batch(next(iter(sets.values())).whole(0), group.device)
            self._score_image(_to_uint8(batch.input), _to_uint8(batch.gt))

    def validate(self) -> ValidationResult:
        by_set, samples = {}, []
        for name in self.sets:
            by_set[name], rows = self._score_set(name, max(2, SAMPLE_ROWS // len(self.sets)))
            samples += rows
        return ValidationResult(by_set, samples)

    def format(self, result: ValidationResult) -> Iterator[str]:
        """Each data set's scores, as text for the log."""
        for data_set, scores in result.by_set.items():
            yield f"{data_set}: " + ", ".join(
                f"{metric.title} {metric.show(scores[name])} "
                f"(input {metric.show(scores[f'input_{name}'])})"
                for name, metric in self.metrics.items()
            )

    def _score_set(self, name: str, row_count: int) -> tuple[dict[str, float], list[list[Image]]]:
        source, group, samples = self.sets[name], self.group, []
        # The processes share the images without padding, so that each image counts once.
        indices = range(group.rank, len(source), group.world_size)
        shown = indices[:: max(1, len(indices) // row_count)][:row_count]
        # values[0] is for the results. values[1] is for the inputs, which are scored only once.
        values = torch.zeros(2, len(source), len(self.metrics), dtype=torch.float64)
        failures = torch.zeros(1)
        for index, example in zip(indices, map_ahead(source.whole, indices, 1), strict=True):
            batch = as_batch(example, group.device)
            restored = self.restore(batch)
            failures += not restored.isfinite().all()
            image, result, gt = map(_to_uint8, (batch.input, restored, batch.gt))
            values[0, index] = self._score_image(result, gt)
            if name not in self._input_scores:
                values[1, index] = self._score_image(image, gt)
            if index in shown:
                samples.append([shrink(_to_numpy(each), 384) for each in (image, result, gt)])
        if count := int(group.sum(failures)):  # All processes stop together.
            raise CandleError(
                f"the network gives NaN or infinite values for {count} of the {len(source)} "
                f"validation images of {name}. Any saved checkpoint is still good. Check the "
                "network in eval mode, or try a lower learning rate or precision=fp32"
            )
        results, inputs = group.sum(values)
        if name not in self._input_scores:
            self._input_scores[name] = self._summarise(inputs, prefix="input_")
        return self._summarise(results) | self._input_scores[name] | {"count": len(source)}, samples

    def _summarise(self, values: Tensor, prefix: str = "") -> dict[str, float]:
        """Reduce a table of images × metrics to one score for each metric."""
        columns = zip(self.metrics.items(), values.T.tolist(), strict=True)
        return {prefix + name: metric.summarise(column) for (name, metric), column in columns}

    def _score_image(self, result: Tensor, gt: Tensor) -> Tensor:
        values = [_metric_value(metric, result, gt) for metric in self.metrics.values()]
        return torch.tensor(values, dtype=torch.float64)


def _metric_value(metric: Metric, result: Tensor, gt: Tensor) -> float:
    """The metric runs on the GPU if it has a version for it."""
    if type(metric) in ON_DEVICE and not result.is_cpu and min(gt.shape[1:]) >= metric.min_side:
        value = ON_DEVICE[type(metric)](result, gt).item()
    else:
        value = metric(_to_numpy(result), _to_numpy(gt))
    return value if math.isnan(value) else min(value, metric.ceiling)


def _to_uint8(batch: Tensor) -> Tensor:
    """The batch's only image, rounded as it would be in an 8-bit file."""
    return (batch[0].nan_to_num().clamp(0, 1) * 255).round().to(torch.uint8)


def _to_numpy(image: Tensor) -> Image:
    return image.permute(1, 2, 0).contiguous().cpu().numpy()
