"""The optimisers: Adam, as in the paper, and Muon, which needs fewer samples on a small network."""

from typing import Annotated, Any, Literal

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from candle_cli.models.model import Model
from candle_cli.runtime.settings import Settings

Beta = Annotated[float, Field(ge=0, lt=1)]


class OptimiserConfig(Settings):
    method: Literal["adam", "muon"] = "adam"
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, as in AdamW."""
    clip: NonNegativeFloat = 0.0
    """Clip the gradient norm to this value. 0 turns clipping off."""

    def build(self, model: Model, precision: str = "fp32") -> list[torch.optim.Optimizer]:
        """Each parameter goes to one optimiser, in a group named after its `part` of the model."""
        # Output layers start at zero. They stay with Adam, since Muon would grow them too fast.
        outputs = model.output_parameters()

        def is_for_muon(weight: Tensor) -> bool:
            is_matrix = weight.ndim > 1 and min(weight.shape[:2]) >= 8
            return self.method == "muon" and is_matrix and weight not in outputs

        def groups(muon: bool) -> list[dict[str, Any]]:
            found = [
                {"part": name, "params": [p for p in part.parameters() if is_for_muon(p) == muon]}
                for name, part in model.named_children()
            ]
            return [group for group in found if group["params"]]

        optimisers: list[torch.optim.Optimizer] = []
        if adam_groups := groups(muon=False):
            options: dict[str, Any] = {"betas": self.betas, "weight_decay": self.weight_decay}
            optimisers.append(torch.optim.AdamW(adam_groups, fused=True, **options))
        if muon_groups := groups(muon=True):
            dtype = torch.bfloat16 if precision == "bf16" else torch.float32
            optimisers.append(Muon(muon_groups, self.weight_decay, dtype))
        return optimisers


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum (Jordan et al., 2024), scaled so that it can use Adam's LR.

    torch's Muon does not accept convolutions, and always orthogonalises in bf16, which most CPUs
    only emulate. This one does so in `dtype`.
    """

    def __init__(
        self, groups: list[dict[str, Any]], weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(groups, {"lr": 0.0, "weight_decay": weight_decay, "momentum": 0.92})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                velocity = self.state[weight].setdefault("velocity", torch.zeros_like(weight))
                velocity.lerp_(weight.grad, 1 - group["momentum"])
                update = weight.grad.lerp(velocity, group["momentum"]).flatten(1)
                direction = _orthogonalise(update.to(self.dtype))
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
