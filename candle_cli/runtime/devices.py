"""Choosing a device and a precision."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch

from candle_cli.errors import CandleError
from candle_cli.runtime.parallel import cgroup_numbers

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def available_devices() -> list[str]:
    """The names of this machine's devices, fastest first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def choose_device(name: str = "auto") -> torch.device:
    present = available_devices()
    wanted = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if wanted not in present:
        known = re.fullmatch(r"mps|cuda:\d+", wanted)
        problem = "is not available" if known else "is not a device"
        raise CandleError(f"{name} {problem}; choose from auto, {', '.join(present)}")
    device = torch.device(wanted)
    if device.type == "cuda":
        _check_usable(device)
    return device


def _check_usable(device: torch.device) -> None:
    """Refuse a GPU that torch lists but cannot use, because of the driver or of torch's build."""
    build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda},"
    other_torch = "a torch for an older CUDA (https://pytorch.org/get-started)"
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            raise CandleError(
                f"{build} cannot use the NVIDIA driver. Most often, the driver is too old.\n"
                f"Update the driver, install {other_torch}, or choose the device cpu"
            )
        major, minor = torch.cuda.get_device_capability(device)
        built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    # An sm_ binary runs on GPUs of its own major version. compute_ (PTX) runs on any later GPU.
    if built and not any(
        (int(a), int(b)) <= (major, minor) and (form == "compute" or int(a) == major)
        for form, a, b in built
    ):
        is_newer = major > max(int(a) for _, a, _ in built)
        remedy = "a newer torch" if is_newer else other_torch
        raise CandleError(
            f"{build} has no code for {device_name(device)} (sm_{major}{minor}).\n"
            f"Install {remedy}, or choose the device cpu"
        )


def choose_devices(name: str, count: int) -> list[torch.device]:
    """`count` GPUs from the named one onwards, or `count` workers on the CPU."""
    first = choose_device(name)
    if first.type == "cpu" or count == 1:
        return [first] * count
    if first.type == "mps":
        raise CandleError("mps is a single device; leave out --devices")
    return [choose_device(f"cuda:{first.index + offset}") for offset in range(count)]


def choose_precision(name: str, device: torch.device) -> str:
    if name != "auto":
        return name
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, PRECISIONS[precision])


@contextmanager
def tf32(device: torch.device, *, enabled: bool) -> Iterator[None]:
    """Turn TF32 and `cudnn.benchmark` on or off on a GPU, whatever the caller or container has set.

    torch has an older and a newer setting for TF32, and reading the older one raises an error if
    the two disagree. So both are set, and both are restored.
    """
    if device.type != "cuda":
        yield
        return
    backends: Any = torch.backends
    cudnn = backends.cudnn
    operators = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, backends.mkldnn.matmul)

    def apply(benchmark: bool, older_matmul: str, older_cudnn: bool, newer: list[str]) -> None:
        cudnn.benchmark, cudnn.allow_tf32 = benchmark, older_cudnn
        torch.set_float32_matmul_precision(older_matmul)
        for operator, precision in zip(operators, newer, strict=True):
            operator.fp32_precision = precision

    older_matmul, older_cudnn = "highest", True  # torch's defaults
    with suppress(RuntimeError):
        older_matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        older_cudnn = cudnn.allow_tf32
    before = cudnn.benchmark, older_matmul, older_cudnn, [op.fp32_precision for op in operators]
    older, newer = ("high", "tf32") if enabled else ("highest", "ieee")
    apply(enabled, older, enabled, [newer] * len(operators))
    try:
        yield
    finally:
        apply(*before)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def free_memory(device: torch.device) -> int | None:
    """The free bytes on a GPU, including torch's unused cache. None for other devices."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def main_memory() -> int | None:
    """The bytes of RAM in this machine, or its container's limit if that is lower."""
    if not hasattr(os, "sysconf"):
        return None
    installed = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = cgroup_numbers("memory.max") + cgroup_numbers("memory/memory.limit_in_bytes")
    return min([installed, *limits])


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()
