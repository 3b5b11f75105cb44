"""Running a network at any size: padding its input, calling it, and choosing its output."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from candle_cli.models.contract import choose_output, in_mode, priors_argument, tensors_in
from candle_cli.models.priors import Priors
from candle_cli.models.procedure import Procedure
from candle_cli.runtime.building import MissingGpuAsCpu
from candle_cli.runtime.settings import Settings


@dataclass(frozen=True)
class Runner:
    """How to call one network, which may be the backbone or the refiner."""

    call: Callable[[nn.Module, Tensor, Priors], Any]
    name: str
    size_multiple: int
    output_index: int | None
    procedure: Procedure = field(default_factory=Procedure)
    is_tested_in_training_mode: bool = False
    mentions_cuda: bool = False
    """Whether the network's code may ask for a GPU, which this machine may lack."""

    @classmethod
    def of(cls, network: nn.Module) -> "Runner":
        """What the network's class declares."""
        return cls(
            _with_priors if priors_argument(network) else _without_priors,
            type(network).__name__,
            int(getattr(network, "size_multiple", 1)),
            getattr(network, "output_index", None),
        )

    def __call__(
        self, network: nn.Module, image: Tensor, priors: Priors
    ) -> tuple[Tensor, list[Tensor]]:
        """The restored image, and all the tensors that the network returned, without padding."""
        padded = self._padded(image, memory_layout(network))
        if padded.shape != image.shape:
            priors = _priors_after_padding(priors, image, padded)
        with ExitStack() as stack:
            if self.is_tested_in_training_mode:
                stack.enter_context(_in_training_mode(network))
            if self.mentions_cuda and image.is_cpu:
                stack.enter_context(MissingGpuAsCpu())
            outputs = tensors_in(self.call(network, padded, priors))
        index = choose_output(self.name, outputs, padded, self.output_index)
        outputs = [_without_padding(each, image, padded) for each in outputs]
        return outputs[index], outputs

    def _padded(self, image: Tensor, layout: torch.memory_format) -> Tensor:
        """Pad the bottom and right edges. It is always a copy, which a network may change."""
        height, width = image.shape[2:]
        sides = (max(side, self.procedure.min_side) for side in (height, width))
        rows, columns = (side + -side % self.size_multiple for side in sides)
        if (rows, columns) == (height, width):
            return image.clone(memory_format=layout)
        can_reflect = rows < 2 * height and columns < 2 * width
        mode = self.procedure.padding if can_reflect else "replicate"
        padded = F.pad(image, (0, columns - width, 0, rows - height), mode=mode)
        return padded.contiguous(memory_format=layout)


class NetworkSettings(Settings):
    """The base class of each kind of network. All have `kind`, `dino`, `geometry` and `build`."""

    procedure: ClassVar[Procedure] = Procedure()

    def runner(self, network: nn.Module) -> Runner:
        return replace(Runner.of(network), procedure=self.procedure)


@contextmanager
def _in_training_mode(network: nn.Module) -> Iterator[None]:
    """If the caller is not training it, its buffers are restored, so no image affects the next."""
    buffers = [] if network.training else [(each, each.clone()) for each in network.buffers()]
    with in_mode(network, training=True):
        yield
    for buffer, before in buffers:
        buffer.data.copy_(before)


def _with_priors(network: nn.Module, image: Tensor, priors: Priors) -> Any:
    return network(image, priors)


def _without_priors(network: nn.Module, image: Tensor, priors: Priors) -> Any:
    return network(image)


def memory_layout(network: nn.Module) -> torch.memory_format:
    """Channels-last is faster, but breaks `view`, so a network must ask for it."""
    asks = getattr(network, "channels_last", False)
    return torch.channels_last if asks else torch.contiguous_format


def _without_padding(output: Tensor, image: Tensor, padded: Tensor) -> Tensor:
    """Crop a map of the padded image, at whatever scale it has. Floats become float32."""
    (height, width), (padded_height, padded_width) = image.shape[2:], padded.shape[2:]
    if output.ndim == 4 and output.shape[2] * padded_width == output.shape[3] * padded_height:
        rows, columns = (-(-side * output.shape[2] // padded_height) for side in (height, width))
        output = output[..., :rows, :columns]
    return output.float() if output.is_floating_point() else output


def _priors_after_padding(priors: Priors, image: Tensor, padded: Tensor) -> Priors:
    taller, wider = (
        (padded.shape[axis] - image.shape[axis]) / image.shape[axis] for axis in (2, 3)
    )
    whole = image.new_tensor([[0, 0, 1, 1]])
    centres, halves = (whole if priors.windows is None else priors.windows).chunk(2, 1)
    growth = halves * image.new_tensor([wider, taller])
    return replace(
        priors,
        windows=torch.cat([centres + growth, halves + growth], 1).expand(image.shape[0], -1),
        overview=image if priors.overview is None else priors.overview,
    )
