"""Adam, as in the paper, and Muon, which needs fewer samples on a small network."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor, nn

from candle_cli.runtime.schema import Settings

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimiserConfig(Settings):
    method: Literal["adam", "muon"] = "adam"
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled, as in AdamW."""
    clip: NonNegativeFloat = 0.0
    """The largest gradient norm; 0 for no limit."""

    def build(self, model: nn.Module) -> list[torch.optim.Optimizer]:
        """Optimisers that cover every parameter once. The trainer sets their rates."""
        hidden: list[nn.Parameter] = []
        others: list[nn.Parameter] = []
        for name, parameter in model.named_parameters():
            is_matrix = parameter.ndim > 1 and min(parameter.shape[:2]) >= 8
            # Output layers start at zero, and should grow no faster than their gradients ask.
            is_hidden = is_matrix and not any(part in name for part in ("head.local", "to_gain"))
            (hidden if is_hidden and self.method == "muon" else others).append(parameter)
        adam = torch.optim.AdamW(
            others, betas=self.betas, weight_decay=self.weight_decay, fused=True
        )
        return [adam, Muon(hidden, self.weight_decay)] if hidden else [adam]


class Muon(torch.optim.Optimizer):
    """Momentum, orthogonalised (Jordan et al., 2024), and scaled to share Adam's rate.

    torch's own takes no convolutions and works in bf16, which most CPUs only emulate.
    """

    def __init__(self, parameters: list[nn.Parameter], weight_decay: float) -> None:
        super().__init__(parameters, {"lr": 0.0, "weight_decay": weight_decay, "momentum": 0.92})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.lerp_(weight.grad, 1 - group["momentum"])
                direction = _orthogonalise(weight.grad.lerp(velocity, group["momentum"]).flatten(1))
                weight.mul_(1 - group["lr"] * group["weight_decay"])
                scale = 0.2 * max(direction.shape) ** 0.5
                weight.add_(direction.reshape(weight.shape), alpha=-group["lr"] * scale)


def _orthogonalise(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps bring every singular value near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalise(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-9)
    for _ in range(5):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=3.4445)
    return matrix
