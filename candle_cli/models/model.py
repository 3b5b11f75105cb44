"""A backbone and its optional refiner: what a checkpoint holds."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from candle_cli.models.contract import declaring
from candle_cli.models.members import Member
from candle_cli.models.priors import Priors
from candle_cli.models.runner import Runner, memory_layout


class Model(nn.Module):
    """Maps B×3×H×W in [0, 1] to the same shape, at any size. The result is float32, unclamped."""

    def __init__(
        self,
        backbone: nn.Module,
        refiner: nn.Module | None = None,
        runners: Mapping[str, Runner] | None = None,
    ) -> None:
        """`runners` has one for each network, by its name. By default, their classes decide."""
        super().__init__()
        self.backbone, self.refiner = backbone, refiner
        self.runners = dict(runners or {name: Runner.of(n) for name, n in self.named_children()})
        self.members: tuple[Member | None, ...] = ()
        self._checkpointing = False
        for part in self.children():
            if memory_layout(part) == torch.channels_last:
                part.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(
        self, image: Tensor, priors: Priors, refine: bool = True, *, all_outputs: bool = False
    ) -> Any:
        """Returns the restored image. `all_outputs` adds a list of the backbone's outputs."""
        restored, outputs = self.runners["backbone"](self.backbone, image, priors)
        if self.refiner is not None and refine:
            # Eq. 10. The caller clamps the result, because a clamp here would stop gradients.
            restored, _ = self.runners["refiner"](self.refiner, restored, priors)
        return (restored, outputs) if all_outputs else restored

    def checkpoint_activations(self, enable: bool) -> None:
        if enable != self._checkpointing:
            for module in declaring(self, "set_grad_checkpointing"):
                module.set_grad_checkpointing(enable)
            self._checkpointing = enable

    def output_parameters(self) -> set[Tensor]:
        """The parameters of the layers that the networks declare as `output_layers`."""
        return {
            parameter
            for module in declaring(self, "output_layers")
            for layer in module.output_layers()
            for parameter in layer.parameters()
        }
