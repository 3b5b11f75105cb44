"""The weights in training, and one optimiser step on them."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from candle_cli.encoders.dino import Encoder
from candle_cli.models.model import Model
from candle_cli.models.priors import Priors
from candle_cli.runtime.devices import autocast, choose_precision
from candle_cli.training.losses import total_loss
from candle_cli.training.recipe import Recipe, Stage
from candle_cli.training.samples import Batch


class TrainingStep:
    def __init__(
        self,
        recipe: Recipe,
        model: Model,
        encoder: Encoder | None,
        lpips: nn.Module | None,
        device: torch.device,
    ) -> None:
        self.recipe, self.device = recipe, device
        self.model = model.to(device)
        self.encoder = encoder.to(device) if encoder else None
        self.lpips = lpips.to(device) if lpips else None
        self.published = copy.deepcopy(model).requires_grad_(False) if recipe.ema else model
        """The weights that are validated and saved: the moving average, if there is one."""
        self.optimisers = recipe.optimiser.build(model)
        precision = choose_precision(recipe.precision, device)
        self.precision = (
            "fp32" if precision == "fp16" else precision
        )  # fp16 would need loss scaling.
        self.stage = recipe.stages[0]
        self.refines = False
        """Whether the refiner has been trained, and so takes part."""

    def begin(self, stage: Stage) -> None:
        self.stage = stage
        self.refines |= stage.trains != "backbone"
        self.model.backbone.requires_grad_(stage.trains != "refiner")
        if self.model.refiner:
            self.model.refiner.requires_grad_(stage.trains != "backbone")
        self.model.checkpoint_activations(stage.checkpoint_activations)

    def adopt_average(self) -> None:
        """Go on from the moving average, so that a part frozen next is the part that was saved."""
        self.model.load_state_dict(self.published.state_dict())

    def restore(self, model: Model, batch: Batch) -> Tensor:
        with autocast(self.device, self.precision):
            semantic = self.encoder(batch["input"]) if self.encoder and self.stage.guided else ()
            return model(batch["input"], Priors(semantic, batch.get("geometry")), self.refines)

    def accumulate(self, batch: Batch) -> Tensor:
        """Add the gradients of a part of the step's batch. Returns its share of the loss."""
        self.model.train()
        self.model.backbone.train(self.stage.trains != "refiner")
        restored = self.restore(self.model, batch)
        loss = total_loss(self.recipe.loss_of(self.stage), restored, batch["truth"], self.lpips)
        loss = loss * len(restored) / self.stage.batch
        loss.backward()
        return loss.detach()

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.model.parameters() if weight.grad is not None]

    def update(self, rate: float, step: int) -> None:
        if self.recipe.optimiser.clip:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.optimiser.clip)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = rate
            optimiser.step()
        if self.recipe.ema:
            # A short memory at first, or the average would keep the starting weights for long.
            decay = min(self.recipe.ema, (1 + step) / (10 + step))
            _lerp(self.published.parameters(), self.model.parameters(), 1 - decay)

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "published": self.published.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "refines": self.refines,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.published.load_state_dict(state["published"])
        for optimiser, saved in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self.refines = state["refines"]


@torch.no_grad()
def _lerp(averages: Iterable[Tensor], weights: Iterable[Tensor], share: float) -> None:
    torch._foreach_lerp_(list(averages), list(weights), share)
