"""Running another project's code as its authors ran it: in their folder, and with their GPU."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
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
    raise next(
        (each for each in errors if not isinstance(each.__cause__ or each, OSError)), errors[0]
    )


@contextmanager
def _without_their_gpu() -> Iterator[None]:
    restore = torch.serialization.default_restore_location
    stand_ins: dict[str, Any] = {
        "torch.serialization.default_restore_location": lambda storage, location: restore(
            storage, "cpu" if _names_a_missing_gpu(location) else location
        )
    }
    if not torch.cuda.is_available():
        stand_ins["torch.cuda.FloatTensor"] = torch.FloatTensor
        stand_ins["torch.cuda.current_device"] = lambda: 0
        stand_ins["torch.UntypedStorage.cuda"] = lambda storage, *_: storage
    with ExitStack() as stack, MissingGpuAsCpu():
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(name, stand_in))
        yield


def _names_a_missing_gpu(device: object) -> bool:
    name = f"cuda:{device}" if type(device) is int else device
    found = isinstance(name, str | torch.device) and re.fullmatch(r"cuda:?(\d*)", str(name))
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return bool(found and int(found[1] or 0) >= count)


class MissingGpuAsCpu(TorchFunctionMode):
    """Inside it, a tensor that is meant for a GPU which this machine lacks goes to the CPU."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = dict(kwargs or {})
        if function is Tensor.cuda:
            device = next((each for each in (*args[1:2], options.get("device")) if each), "cuda")
            function, args, options = Tensor.to, (args[0], device), {}
        if function is Tensor.to and any(map(_names_a_missing_gpu, (*args, options.get("device")))):
            # A real move makes a copy. That turns a parameter into a tensor that is not saved.
            args = args[0].clone(), *("cpu" if _names_a_missing_gpu(a) else a for a in args[1:])
        if "device" in options and _names_a_missing_gpu(options["device"]):
            options["device"] = "cpu"
        return function(*args, **options)


def _register_gpu_tensors(network: nn.Module) -> None:
    """Make each plain tensor on a GPU a buffer, so that it follows the network to any device."""
    for module in network.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, Tensor) and value.is_cuda:
                delattr(module, name)
                module.register_buffer(name, value.detach(), persistent=False)
