"""PyTorch's pickled files, read without running the code that they may hold."""

import io
import pickle
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

_TENSOR_PARTS = {
    ("collections", "OrderedDict"),
    ("torch._utils", "_rebuild_parameter"),
    ("torch._utils", "_rebuild_tensor_v2"),
}


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in _TENSOR_PARTS:
            raise pickle.UnpicklingError(f"{module}.{name} is not part of a tensor")
        return super().find_class(module, name)


_TENSORS_ONLY = SimpleNamespace(
    __name__=__name__,
    Unpickler=_TensorsOnly,
    load=lambda file, **options: _TensorsOnly(file, **options).load(),
)


def unpickle_tensors(path: Path) -> Any:
    if zipfile.is_zipfile(path):
        return torch.load(path, map_location="cpu", weights_only=True)
    # LPIPS and FID were published before torch 1.6 moved to zip, and newer torch has no
    # `weights_only` for such files. Given bytes, it never tries its still older tar reader.
    return torch.load(
        io.BytesIO(path.read_bytes()),
        map_location="cpu",
        pickle_module=_TENSORS_ONLY,
        weights_only=False,
    )
