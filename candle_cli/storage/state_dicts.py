"""Finding state dicts inside whatever a training script saved."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

StateDict = dict[str, Tensor]

# What torch.compile, FSDP and activation checkpointing put into the middle of a key.
_WRAPPED = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_MAX_NESTING = 3
_MAX_PREFIXES = 4


def state_dicts(saved: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    """Each table of tensors in `saved`, and the keys that lead to it, joined by slashes."""
    if isinstance(saved, list | tuple):
        saved = dict(enumerate(saved))
    if not isinstance(saved, dict) or len(place) > _MAX_NESTING:
        return
    is_module = "_modules" in saved
    tensors = {
        _WRAPPED.sub("", key): value.detach()
        for key, value in (_module_state(saved) if is_module else saved.items())
        if isinstance(key, str) and isinstance(value, Tensor)
    }
    if tensors:
        yield "/".join(place), tensors
    if not is_module:
        for key, value in saved.items():
            yield from state_dicts(value, (*place, str(key)))


def _module_state(module: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The state dict of a whole pickled `nn.Module`, from its attributes."""
    unsaved = module.get("_non_persistent_buffers_set", ())
    for name, value in {**module.get("_parameters", {}), **module.get("_buffers", {})}.items():
        if name not in unsaved:
            yield prefix + name, value
    for name, child in module.get("_modules", {}).items():
        yield from _module_state(child or {}, f"{prefix}{name}.")


def by_prefix(weights: StateDict, prefix: str = "") -> Iterator[tuple[str, StateDict]]:
    """`weights`, then the tensors under each prefix, such as `module.` or `net.`, without it."""
    yield prefix, weights
    if prefix.count(".") < _MAX_PREFIXES:
        groups: dict[str, StateDict] = defaultdict(dict)
        for key, value in weights.items():
            first, dot, rest = key.partition(".")
            if dot:
                groups[first][rest] = value
        for first, group in groups.items():
            yield from by_prefix(group, f"{prefix}{first}.")


def without_common_prefix(weights: StateDict, prefix: str) -> StateDict:
    if not all(key.startswith(prefix) for key in weights):
        return weights
    return {key.removeprefix(prefix): value for key, value in weights.items()}
