"""Counting the memory of a training pass, without a device and without computing.

The real model runs on the meta device, under CUDA's autocast rules, while its live tensors are
summed. The peak covers the forward pass, the backward pass, and what checkpointing recomputes.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from candle_cli.models.model import Model
from candle_cli.training.batches import Batch, priors_of
from candle_cli.training.losses import ssim
from candle_cli.training.recipe import Recipe, Stage
from candle_cli.training.step import set_trained_parts

META = torch.device("meta")

# From https://docs.pytorch.org/docs/stable/amp.html, as far as restoration networks use them.
_HALF = {
    *("conv1d", "conv2d", "conv3d", "conv_transpose2d", "linear", "prelu", "einsum"),
    *("matmul", "__matmul__", "mm", "bmm", "addmm", "baddbmm", "scaled_dot_product_attention"),
}
_FULL = {
    *("layer_norm", "group_norm", "rms_norm", "normalize", "norm", "interpolate", "grid_sample"),
    *("softmax", "log_softmax", "logsumexp", "softplus", "sum", "cumsum", "prod"),
    *("exp", "log", "log1p", "pow", "__pow__", "square", "rsqrt", "reciprocal"),
}


def random_batch(recipe: Recipe, crop: int | None, count: int, device: torch.device) -> Batch:
    """A batch of the shapes that the loader gives. Without a crop, those of validation."""
    whole = recipe.model.working_size[::-1]
    size = (crop, crop) if crop else whole
    batch = {key: torch.rand(count, 3, *size, device=device) for key in ("input", "gt")}
    if crop and recipe.data.context == "whole" and not recipe.data.relight:
        batch["overview"] = torch.rand(count, 3, *whole, device=device)
        batch["windows"], size = torch.full((count, 4), 0.25, device=device), whole
    if channels := {"depth": 6, "normals": 3}.get(recipe.model.network.geometry):
        batch["geometry"] = torch.rand(count, channels, *size, device=device)
    return batch


class MemoryCount:
    """All figures are bytes on one device."""

    def __init__(self, recipe: Recipe, model: Model, precision: str, processes: int) -> None:
        self.recipe, self.precision = recipe, precision
        empty = {
            id(tensor): _emptied(tensor) for tensor in chain(model.parameters(), model.buffers())
        }
        self.model, self.encoder = copy.deepcopy(model, empty), recipe.model.meta_encoder()
        self.trainable: set[Tensor] = {p for p in self.model.parameters() if p.requires_grad}
        for weight in self.trainable:
            weight.grad = torch.empty_like(weight)
        # Weights, gradients and Adam's two moments; the EMA; DistributedDataParallel's buckets.
        copies = 4 + bool(recipe.ema) + (processes > 1)
        self.resident = copies * _bytes(self.model) + (_bytes(self.encoder) if self.encoder else 0)
        self._layouts: dict[Any, Any] = {}
        self._priors: dict[tuple[int, ...], tuple[Any, int]] = {}

    def sample(self, stage: Stage, checkpoint_activations: bool, refines: bool) -> int:
        """The peak of one sample's forward and backward pass."""
        set_trained_parts(self.model, stage, self.trainable)
        self.model.checkpoint_activations(checkpoint_activations)
        batch = random_batch(self.recipe, stage.crop, 1, META)
        # BatchNorm refuses one value for each channel, which a pooled branch would give it.
        for module in self.model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()

        def forward_and_backward(restore: Callable[[], Tensor]) -> None:
            with self._autocast():
                restored = restore()
            loss = ssim(restored, batch["gt"])
            seed = (torch.ones_like(loss),)
            with self._autocast():  # `backward()` would switch the mode off while it recomputes.
                torch.autograd.graph._engine_run_backward(
                    (loss,), seed, False, False, (), allow_unreachable=True, accumulate_grad=True
                )

        return self._peak(batch, refines, forward_and_backward)

    def validation(self, refines: bool) -> int:
        """The peak of restoring one whole image."""
        self.model.eval()
        with torch.no_grad(), self._autocast():
            batch = random_batch(self.recipe, None, 1, META)
            return self._peak(batch, refines, lambda restore: restore())

    def _peak(self, batch: Batch, refines: bool, run: Callable[[Any], object]) -> int:
        seen = tuple(batch.get("overview", batch["input"]).shape)
        if seen not in self._priors:
            with (
                _LiveBytes(self._layouts) as live,
                self._autocast() if self.precision == "bf16" else nullcontext(),
            ):
                self._priors[seen] = priors_of(batch, self.encoder).semantic, live.peak
        tokens, encoding = self._priors[seen]
        priors = replace(priors_of(batch, None), semantic=tokens)
        with _LiveBytes(self._layouts) as live:
            run(lambda: self.model(batch["input"], priors, refines))
        return max(encoding, live.peak) + sum(t.nbytes for t in (*batch.values(), *tokens))

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        with torch.autocast("cpu", torch.bfloat16, self.precision != "fp32"), _CudaRules():
            yield


def _emptied(tensor: Tensor) -> Tensor:
    empty = torch.empty_like(tensor, device=META)
    return nn.Parameter(empty, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else empty


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in chain(module.parameters(), module.buffers()))


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return (
        tuple(map(_signature, value)) if isinstance(value, list | tuple) else (type(value), value)
    )


class _LiveBytes(TorchDispatchMode):
    """Meta kernels are slow Python, and blocks repeat, so `layouts` remembers their results."""

    def __init__(self, layouts: dict[Any, Any]) -> None:
        super().__init__()
        self.now, self.peak, self.layouts = 0, 0, layouts

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(output.alias_info for output in func._schema.returns):  # A view, or in place.
            return args[0] if func is torch.ops.aten.add_.Tensor else func(*args, **kwargs)
        key = (func, _signature(args), _signature(list(kwargs.items())))
        if layout := self.layouts.get(key):
            result = torch.empty_strided(*layout[:2], dtype=layout[2], device=META)
            fresh = [result.untyped_storage()]
        else:
            result = func(*args, **kwargs)
            known, fresh = (
                [t.untyped_storage() for t in tree_leaves(tree) if isinstance(t, Tensor)]
                for tree in ((args, kwargs), result)
            )
            fresh = [storage for storage in fresh if all(storage is not old for old in known)]
            if fresh and isinstance(result, Tensor) and result.is_meta:
                self.layouts[key] = _signature(result)
        for storage in fresh:
            self.now += storage.nbytes()
            weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        return result

    def _free(self, size: int) -> None:
        self.now -= size


class _CudaRules(TorchFunctionMode):
    """Autocast's casts, and attention that never holds its matrix, as a GPU's kernels do not.

    The CPU's autocast does nothing to meta tensors, and serves as the switch.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if (name in _HALF or name in _FULL) and torch.is_autocast_enabled("cpu"):
            dtype = torch.bfloat16 if name in _HALF else torch.float32
            args, kwargs = tree_map_only(
                Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, (args, kwargs)
            )
        if name == "scaled_dot_product_attention" and len(args) >= 3:
            return _FusedAttention.apply(*args[:3])
        return func(*args, **kwargs)


class _FusedAttention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        result = query.new_empty(*query.shape[:-1], value.shape[-1])
        context.save_for_backward(query, key, value, result)
        return result

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, ...]:
        return tuple(torch.empty_like(tensor) for tensor in context.saved_tensors[:3])
