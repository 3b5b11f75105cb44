"""The model in training, and one optimiser step on it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from threading import Event
from typing import Any

import torch
from torch import Tensor, nn

from candle_cli.encoders.dino import Encoder
from candle_cli.models.model import Model
from candle_cli.runtime.devices import autocast, choose_precision
from candle_cli.training.acceleration import tuned
from candle_cli.training.batches import Batch, priors_of
from candle_cli.training.distributed import Cluster
from candle_cli.training.losses import Loss, load_term
from candle_cli.training.recipe import Recipe, Stage


def set_trained_parts(model: Model, stage: Stage, trainable: set[Tensor]) -> None:
    """Freeze the parts that the stage does not train, and what the network itself has frozen."""
    for name, part in model.named_children():
        trains = stage.trains in (name, "both")
        part.train(trains)
        for weight in part.parameters():
            weight.requires_grad_(trains and weight in trainable)


class TrainingStep:
    def __init__(
        self,
        recipe: Recipe,
        model: Model,
        encoder: Encoder | None,
        cluster: Cluster,
        metric_weights: Path | None = None,
    ) -> None:
        self.recipe, self.cluster, self.device = recipe, cluster, cluster.device
        self.model = model.to(self.device)
        self.encoder = encoder.to(self.device) if encoder else None
        self.trainable: set[Tensor] = {p for p in model.parameters() if p.requires_grad}
        self.optimisers = recipe.optimiser.build(model)
        self.precision = choose_precision(recipe.precision, self.device)
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=self.precision == "fp16")
        self.ema: Any = None
        if recipe.ema:
            from timm.utils import ModelEmaV3  # Slow to import.

            self.ema = ModelEmaV3(model).requires_grad_(False)
        load = cache(lambda key: load_term(key, self.device, metric_weights))
        self._losses = [Loss(recipe.loss_of(stage), load) for stage in recipe.stages]
        for stage, loss in zip(recipe.stages, self._losses, strict=True):
            loss.check(stage.crop, self.device)
        self.stage, self.loss = recipe.stages[0], self._losses[0]
        self.refines = False
        """Whether the refiner has been trained, and so takes part."""
        self._wrapped: nn.Module = self.model

    @property
    def averaged(self) -> Model:
        """What is validated and saved: the EMA if there is one, or else the model."""
        return self.ema.module if self.ema else self.model

    def begin(self, stage: Stage, checkpoint_activations: bool, *, alone: bool = False) -> None:
        """`alone` is for trials, whose gradients stay in this process."""
        self.stage, self.loss = stage, self._losses[self.recipe.stages.index(stage)]
        self.refines |= stage.trains != "backbone"
        self.model.zero_grad()
        set_trained_parts(self.model, stage, self.trainable)
        self.model.checkpoint_activations(checkpoint_activations)
        self._wrapped = self.model
        if not alone:
            self._wrapped = self.cluster.wrap(
                self.model, self.recipe.model.is_foreign or not stage.guided
            )

    def adopt_average(self) -> None:
        """Go on from the EMA, so that a part frozen next is the part that was saved."""
        self.model.load_state_dict(self.averaged.state_dict())

    def restore(self, model: nn.Module, batch: Batch) -> Tensor:
        with autocast(self.device, self.precision):
            grid = self.stage.grid if torch.is_grad_enabled() else None  # Not in validation.
            priors = priors_of(batch, self.encoder if self.stage.guided else None, grid)
            return model(batch["input"], priors, self.refines)

    def backward(self, batch: Batch) -> Tensor:
        """Add one micro-batch's gradients. Returns its share of the loss and of each term."""
        with tuned(self.device):
            restored = self.restore(self._wrapped, batch)
        result = restored.detach().requires_grad_()
        values = self.loss(result, batch["gt"]) * (len(result) / self.stage.batch)
        # DistributedDataParallel takes the mean over processes, and the shares need their sum.
        self.scaler.scale(values[0] * self.cluster.size).backward()
        with tuned(self.device):
            restored.backward(result.grad)
        return values.detach()

    def run(
        self, batches: Sequence[Batch], rates: dict[str, float], step: int, stop: Event
    ) -> tuple[dict[str, float] | None, bool]:
        """Returns the losses (None if the step was skipped), and whether any process must stop."""
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        while True:
            values, norm = self._gradients(batches)
            flags = torch.stack([~norm.isfinite(), torch.full_like(norm, stop.is_set()) > 0])
            # The step's one wait for the device.
            *losses, overflowed, stopping = self.cluster.sum(torch.cat([values, flags])).tolist()
            is_finite = all(map(math.isfinite, losses))
            if is_finite:
                self.scaler.update()
            if is_finite and not overflowed:
                self._update(norm, rates, step)
                names = ["loss", *(f"loss/{name}" for name in self.loss.names)]
                return dict(zip(names, losses, strict=True)), bool(stopping)
            for buffer, before in buffers:  # Or BatchNorm would keep the NaN.
                buffer.copy_(before)
            if not is_finite:
                self.scaler.update(self.scaler.get_scale())
            # In fp16, try the same samples at the lower loss scale, so that none is lost.
            if not is_finite or self.scaler.get_scale() <= 1:
                return None, bool(stopping)

    def _gradients(self, batches: Sequence[Batch]) -> tuple[Tensor, Tensor]:
        self.model.zero_grad()
        shares = []
        for number, batch in enumerate(batches, 1):
            with self.cluster.accumulating(self._wrapped, number < len(batches)):
                shares.append(self.backward(batch))
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        gradients = [weight.grad for weight in self.model.parameters() if weight.grad is not None]
        return torch.stack(shares).sum(0), nn.utils.get_total_norm(gradients)

    def _update(self, norm: Tensor, rates: dict[str, float], step: int) -> None:
        if self.recipe.optimiser.clip:
            nn.utils.clip_grads_with_norm_(
                self.model.parameters(), self.recipe.optimiser.clip, norm
            )
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rates[group["part"]]
            optimiser.step()
        if self.ema:
            # A short memory at first, or the average would keep the starting weights for long.
            self.ema.decay = min(self.recipe.ema, (1 + step) / (10 + step))
            self.ema.update(self.model)

    @contextmanager
    def evaluating(self) -> Iterator[Model]:
        modes = [(module, module.training) for module in self.averaged.modules()]
        try:
            # Whole images would each need their own compiled code.
            with torch.no_grad(), torch.compiler.set_stance("force_eager"):
                yield self.averaged.eval()
        finally:
            for module, mode in modes:
                module.training = mode

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "published": self.averaged.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "scaler": self.scaler.state_dict(),
            "refines": self.refines,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.averaged.load_state_dict(state["published"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            # The groups follow from the recipe. Version 1 had one, in the same order.
            optimiser.load_state_dict(optimiser.state_dict() | {"state": saved["state"]})
        if state.get("scaler"):
            self.scaler.load_state_dict(state["scaler"])
        self.refines = state["refines"]
