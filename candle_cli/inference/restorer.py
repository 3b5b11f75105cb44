"""The one interface between networks and the code that runs them on photos."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from torch import Tensor, nn

from candle_cli.models.priors import Priors
from candle_cli.runtime.devices import autocast


class Restorer(Protocol):
    """Images are N×3×H×W float32 in [0, 1], of any size. Results have the same shape."""

    def prepare(self, overview: Tensor, geometry: Tensor | None) -> Any:
        """What all regions share, from the whole image at working size."""

    def restore(self, regions: Tensor, windows: Tensor | None, context: Any) -> Tensor:
        """`windows` places the regions, as in `Priors`. None means the overview itself."""


@dataclass(frozen=True)
class NetworkRestorer:
    """A model, with its encoder."""

    model: nn.Module
    encoder: nn.Module | None

    def prepare(self, overview: Tensor, geometry: Tensor | None) -> Priors:
        return Priors(self.encoder(overview) if self.encoder else (), geometry, overview)

    def restore(self, regions: Tensor, windows: Tensor | None, context: Priors) -> Tensor:
        return self.model(regions, replace(context, windows=windows))


class BorrowedRestorer(NetworkRestorer):
    """For a model that its owner may still be training: each call leaves its mode as it was."""

    def restore(self, regions: Tensor, windows: Tensor | None, context: Priors) -> Tensor:
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            return super().restore(regions, windows, context)
        finally:
            for module, training in modes.items():
                module.training = training


class NotFiniteError(ArithmeticError):
    """A network returned NaN or infinity, which would be saved as a black picture."""


@dataclass(frozen=True)
class AtPrecision:
    """Runs a restorer under autocast. Its results are float32, finite, and within [0, 1]."""

    restorer: Restorer
    precision: str

    def prepare(self, overview: Tensor, geometry: Tensor | None) -> Any:
        with autocast(overview.device, self.precision):
            return self.restorer.prepare(overview, geometry)

    def restore(self, regions: Tensor, windows: Tensor | None, context: Any) -> Tensor:
        with autocast(regions.device, self.precision):
            restored = self.restorer.restore(regions, windows, context).float()
        if not restored.sum().isfinite():
            raise NotFiniteError
        return restored.clamp(0, 1)
