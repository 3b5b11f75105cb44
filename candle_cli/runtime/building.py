"""Running another project's constructor as its authors ran it: in their folder, and with a GPU."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, nullcontext
from pathlib import Path
from typing import Any, TypeVar
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

Built = TypeVar("Built")


def build_as_authors(construct: Callable[[], Built], folders: Sequence[Path]) -> Built:
    """Call `construct` in each of `folders` until it works, since it may read a relative path."""
    errors: list[Exception] = []
    random_state = torch.get_rng_state()
    for folder in dict.fromkeys(map(os.path.abspath, folders)):
        try:
            with chdir(folder), _without_their_gpu():
                built = construct()
        except Exception as error:
            errors.append(error)
            torch.set_rng_state(random_state)
            continue
        if isinstance(built, nn.Module):
            _register_gpu_tensors(built)
        return built
    # An attempt that found its files came further than one that did not.
    raise next((error for error in errors if not isinstance(error, OSError)), errors[0])


@contextmanager
def _without_their_gpu() -> Iterator[None]:
    """What is meant for a GPU that this machine lacks goes to the CPU, and candle then moves it."""
    restore = torch.serialization.default_restore_location

    def restore_if_possible(storage: Any, location: str) -> Any:
        return restore(storage, "cpu" if _is_absent_gpu(location) else location)

    with (
        patch("torch.serialization.default_restore_location", restore_if_possible),
        nullcontext() if torch.cuda.is_available() else _CudaAsCpu(),
    ):
        yield


def _is_absent_gpu(device: object) -> bool:
    found = isinstance(device, str | torch.device) and re.fullmatch(r"cuda:?(\d*)", str(device))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return bool(found and int(found[1] or 0) >= count)


class _CudaAsCpu(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if function is Tensor.cuda:
            function, args, options = Tensor.to, (args[0], "cuda"), {}
        if function is Tensor.to and any(map(_is_absent_gpu, (*args, options.get("device")))):
            # A parameter that is moved to a GPU becomes a plain tensor, which is not saved.
            args = args[0].detach(), *("cpu" if _is_absent_gpu(each) else each for each in args[1:])
        if _is_absent_gpu(options.get("device")):
            options["device"] = "cpu"
        return function(*args, **options)


def _register_gpu_tensors(network: nn.Module) -> None:
    """Make each plain tensor on a GPU a buffer, so that it follows the network to any device."""
    for module in network.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor) and value.is_cuda:
                delattr(module, name)
                module.register_buffer(name, value.detach(), persistent=False)
