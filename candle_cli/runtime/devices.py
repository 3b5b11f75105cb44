"""Choosing a device and a precision."""

import re
from contextlib import AbstractContextManager, nullcontext

import torch

from candle_cli.errors import CandleError

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def available_devices() -> list[str]:
    """Best first."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    return [*gpus, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]


def choose_device(name: str = "auto") -> torch.device:
    present = available_devices()
    wanted = {"auto": present[0], "cuda": "cuda:0"}.get(name, name)
    if wanted not in present:
        known = re.fullmatch(r"mps|cuda:\d+", wanted)
        problem = "is not available" if known else "is not a device"
        raise CandleError(f"{name} {problem}; choose from auto, {', '.join(present)}")
    return torch.device(wanted)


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
        if name not in PRECISIONS:
            raise CandleError(f"unknown precision {name}; choose auto, {', '.join(PRECISIONS)}")
        return name
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, PRECISIONS[precision])


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def free_memory(device: torch.device) -> int | None:
    """Bytes that a GPU could still give us, counting what torch holds in its cache."""
    if device.type != "cuda":
        return None
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def synchronise(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


def is_out_of_memory(error: BaseException) -> bool:
    """Only this error, and no other that a GPU raises, is cured by smaller tiles."""
    phrases = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in phrases)
    )
