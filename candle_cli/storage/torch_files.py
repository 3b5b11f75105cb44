"""Reading safetensors and PyTorch files without running their code, and finding their weights."""

import io
import pickle
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from candle_cli.errors import CandleError


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(40)


def is_safetensors(path: Path) -> bool:
    """A safetensors file starts with its header's length in 8 bytes, and then the JSON header."""
    return _first_bytes(path)[4:9] == b"\0\0\0\0{"


def read_weights(path: Path) -> dict[str, Any]:
    """Read a safetensors or PyTorch file, whatever its suffix. No code in it is ever run."""
    if not path.is_file():
        raise CandleError(f"no weights file at {path}")
    start, is_safe_format = _first_bytes(path), is_safetensors(path)
    if not is_safe_format and not start.startswith((ZIP_MAGIC, PICKLE_MAGIC)):
        # The first bytes let the user recognise a download page or a Git LFS pointer.
        found = f"starts with {str(start)[1:]}" if start else "is empty"
        raise CandleError(f"{path} is not a safetensors or PyTorch file: it {found}")
    try:
        content = load_file(path) if is_safe_format else unpickle_tensors(path)
    except (CandleError, MemoryError):
        raise
    except Exception as error:  # Damaged files raise almost anything.
        raise CandleError(
            f"cannot read weights from {path}: {_why_unreadable(path, start)}"
        ) from error
    return content if isinstance(content, dict) else {"": content}


def _why_unreadable(path: Path, start: bytes) -> str:
    if start.startswith(ZIP_MAGIC) and zipfile.is_zipfile(path):
        return "it is a zip archive that torch.save did not write, or is damaged; try unpacking it"
    if start.startswith(PICKLE_MAGIC) and not is_safetensors(path):
        return "it is cut off, or a pickle of more than tensors that torch.save did not write"
    return "it is cut off or damaged; copy or download it again"


def misfits(expected: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> dict[str, str]:
    """Each key that keeps `weights` from being loaded, and what is wrong with it."""
    found = {}
    for key in (*expected, *weights):
        if key not in weights or key not in expected:
            found[key] = "is missing" if key in expected else "is unknown"
        elif torch.nn.parameter.is_lazy(expected[key]):  # A lazy module takes any shape.
            continue
        elif getattr(weights[key], "shape", None) != (shape := expected[key].shape):
            found[key] = f"should have the shape {tuple(shape)}"
    return found


def load_strictly(module: torch.nn.Module, weights: Mapping[str, Tensor], mismatch: str) -> None:
    """Load every tensor, or fail with `mismatch` and the first key that does not fit."""
    for key, problem in misfits(module.state_dict(), weights).items():
        raise CandleError(f"{mismatch}: {key} {problem}")
    module.load_state_dict(weights)
    flush_denormals(module)


@torch.no_grad()
def flush_denormals(module: torch.nn.Module) -> None:
    """Zero the weights that decay has left below 1e-38. They make a CPU tens of times slower."""
    for weight in module.parameters():
        if weight.is_floating_point():
            weight.masked_fill_(weight.abs() < torch.finfo(torch.float32).tiny, 0)


ZIP_MAGIC = b"PK\x03\x04"
PICKLE_MAGIC = b"\x80"

_ALLOWED = {
    ("__builtin__", "set"),
    ("builtins", "set"),
    ("collections", "OrderedDict"),
    ("torch", "Size"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor"),
    ("torch._utils", "_rebuild_tensor_v2"),
}


class Placeholder(dict[Any, Any]):
    """Replaces every class or function in a pickle that is not allowed, so none is imported.

    It keeps the object's items and attributes as its own items, and does nothing else.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]
    dump_patches = False  # torch asks this of a module's class, in a file from before torch 1.6.

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __call__(self, *_: object) -> "Placeholder":
        return Placeholder()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def append(self, _: object) -> None:
        pass

    extend = add = append


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in _ALLOWED:
            return super().find_class(module, name)
        if (module, name) == ("torch._utils", "_rebuild_parameter_with_state"):
            return lambda tensor, *_: tensor
        return type("Placeholder", (Placeholder,), {})  # A file may set attributes on it.


_PICKLE_MODULE = SimpleNamespace(
    __name__=__name__,
    Unpickler=_Unpickler,
    load=lambda file, **options: _Unpickler(file, **options).load(),
)


def unpickle_tensors(path: Path) -> Any:
    """Load tensors and plain containers, with a `Placeholder` for every other object.

    torch's own `weights_only` would refuse a whole file for the options saved beside its weights,
    and newer releases refuse the format from before torch 1.6, which LPIPS and FID use.
    """
    with path.open("rb") as file:
        is_zip = file.read(len(ZIP_MAGIC)) == ZIP_MAGIC
        file.seek(0)
        # torch.load would hand such an archive to torch.jit.load, which runs its code.
        if is_zip and "constants.pkl" in torch._C.PyTorchFileReader(file).get_all_records():
            raise CandleError(
                f"{path} is a TorchScript program, and candle runs no code from a file. If you "
                "trust it, save its weights: torch.save(torch.jit.load(FILE).state_dict(), NEW)"
            )
        file.seek(0)
        # Given bytes, torch never tries its oldest reader, which unpacks a tar file.
        source = file if is_zip else io.BytesIO(file.read())
        with warnings.catch_warnings(action="ignore"):  # A placeholder's source is not the class's.
            return torch.load(source, "cpu", pickle_module=_PICKLE_MODULE, weights_only=False)


StateDict = dict[str, Tensor]

# What torch.compile, FSDP and activation checkpointing put into the middle of a key.
_WRAPPED = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_MAX_NESTING = 3
_MAX_PREFIXES = 4


def state_dicts(saved: Any, place: tuple[str, ...] = ()) -> Iterator[tuple[str, StateDict]]:
    """Yield (place, state dict) for each in `saved`. A place is a path of keys: `ema/model`."""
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
    """Yield `weights`, then the tensors under each prefix such as `module.`, with it removed."""
    yield prefix, weights
    if prefix.count(".") < _MAX_PREFIXES:
        groups: dict[str, StateDict] = defaultdict(dict)
        for key, value in weights.items():
            first, dot, rest = key.partition(".")
            if dot:
                groups[first][rest] = value
        for first, group in groups.items():
            yield from by_prefix(group, f"{prefix}{first}.")


def rename_keys(weights: StateDict, renames: Mapping[str, str]) -> StateDict:
    """Replace each regular expression in every key, in the order of `renames`."""
    for pattern, replacement in renames.items():
        weights = {re.sub(pattern, replacement, key): value for key, value in weights.items()}
    return weights
