"""PyTorch's pickled files, read without running the code that they may hold."""

import io
import pickle
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from candle_cli.errors import CandleError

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
    """Stands for any other class or function that a file names, which is never imported.

    It keeps the object's items and attributes as its own items, and does nothing else.
    """

    __hash__ = object.__hash__  # type: ignore[assignment]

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
    """Tensors and plain containers, with a `Placeholder` for every other object.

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
        return torch.load(source, "cpu", pickle_module=_PICKLE_MODULE, weights_only=False)
