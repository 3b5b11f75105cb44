"""A stand-in for CUDA: it computes on the CPU, says it is `cuda:N`, and refuses what CUDA refuses.

Torch takes its tensors for CUDA's, so CUDA's own autocast rules, GradScaler and every `cuda` branch
run. It cannot show kernels, streams, NCCL, speed or real memory. It uses private parts of torch,
and cannot be undone: call `install` in a process of its own.
"""

import os
import threading
from collections import Counter
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from types import SimpleNamespace

import torch
from torch.optim import optimizer
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
IS_POSSIBLE = hasattr(torch._C, "_ensureCUDADeviceGuardSet") and hasattr(
    backend_registration, "_setup_privateuseone_for_python_backend"
)
WRONG_DEVICE = "Expected all tensors to be on the same device"

_COPIES = {aten.copy_, aten._to_copy, aten._foreach_copy_}
_WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten.masked_select}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# Autograd asks the driver for the stream of a CUDA gradient. So gradients carry another device's
# name until they reach their parameter.
_IN_BACKWARD = "lazy"
_backward_runs = ContextVar("backward_runs", default=False)


@dataclass
class Card:
    """What the pretend cards say about themselves, and what they have computed."""

    capability: tuple[int, int] = (9, 0)
    gibibytes: int = 80
    count: int = 2
    work: Counter = field(default_factory=Counter)
    """Calls, by the operator's name and the type of its first tensor."""
    waits: int = 0
    """How often the host has read a result."""


card = Card()


class CudaTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values, device):
        with torch.inference_mode(values.is_inference()):
            self = torch.Tensor._make_wrapper_subclass(
                cls,
                values.shape,
                strides=values.stride(),
                storage_offset=values.storage_offset(),
                dtype=values.dtype,
                device=device,
            )
        self.on_host = values
        return self

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})

    # With these two, `Module.to` keeps each parameter's identity, as it does on a real card.
    def __tensor_flatten__(self):
        return ["on_host"], self.device

    @staticmethod
    def __tensor_unflatten__(parts, device, *_):
        return CudaTensor(parts["on_host"], device)

    def tolist(self):
        card.waits += 1
        return self.on_host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy")
        return self.detach().cpu().numpy()

    def __format__(self, spec):
        return format(self.on_host, spec)

    def __repr__(self):
        return f"CudaTensor({self.on_host!r}, {self.device})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def __reduce_ex__(self, protocol):
        return self.on_host.__reduce_ex__(protocol)


class _Mode(TorchDispatchMode):
    """Sees the calls that name a card but hold no tensor of one, such as `zeros(device=...)`."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return _dispatch(operator, args, kwargs or {})


def _is_card(value):
    return isinstance(value, torch.device) and value.type in ("cuda", _IN_BACKWARD)


@cache
def _is_composite(operator):
    return operator.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(
        operator.name(), "CompositeImplicitAutograd"
    )


def _map_tensors(function, value):
    """As torch's `tree_map_only`, which would take most of the tests' time."""
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return function(value) if isinstance(value, torch.Tensor) else value


def _dispatch(operator, args, kwargs):
    tensors = []

    def to_host(tensor):
        tensors.append(tensor)
        return tensor.on_host if isinstance(tensor, CudaTensor) else tensor

    host_args = _map_tensors(to_host, args)
    host_kwargs = {key: _map_tensors(to_host, value) for key, value in kwargs.items()}
    on_card = [tensor for tensor in tensors if isinstance(tensor, CudaTensor)]
    if not on_card and not any(map(_is_card, (*args, kwargs.get("device")))):
        return operator(*args, **kwargs)
    if operator.overloadpacket is aten._has_compatible_shallow_copy_type:
        return False
    if _is_composite(operator):  # Inference mode leaves these whole.
        with _Mode():
            return operator.decompose(*args, **kwargs)
    if len(on_card) < len(tensors) or len({tensor.device.index for tensor in tensors}) > 1:
        _check_devices(operator, args, tensors)

    target = kwargs.get("device") or on_card[0].device
    if _is_card(kwargs.get("device")):
        host_kwargs["device"] = torch.device("cpu")
    result = _compute(operator, host_args, host_kwargs)
    card.work[operator.overloadpacket.__name__, tensors[0].dtype if tensors else None] += 1
    card.waits += operator.overloadpacket in _WAITING or not _is_card(target)
    if not _is_card(target):
        return result
    if operator._schema.is_mutable:
        given = {id(getattr(tensor, "on_host", tensor)): tensor for tensor in tensors}
        if id(result) in given:
            return given[id(result)]
    device = _result_device(target)
    return _map_tensors(lambda values: CudaTensor(values, device), result)


def _check_devices(operator, args, tensors):
    """A CPU scalar may be read beside a card's tensors, and CPU indices may pick from one."""
    if operator.overloadpacket in _COPIES:
        return
    if operator.overloadpacket in _INDEXING:
        on_card = [index for index in args[1] if isinstance(index, CudaTensor)]
        tensors = [args[0], *on_card, *filter(torch.is_tensor, args[2:])]
    written = args[0] if operator._schema.is_mutable else None
    places = {
        f"cuda:{tensor.device.index}" if isinstance(tensor, CudaTensor) else tensor.device.type
        for tensor in tensors
        if isinstance(tensor, CudaTensor) or tensor.ndim or tensor is written
    }
    if len(places) > 1:
        raise RuntimeError(f"{WRONG_DEVICE}, but {operator} got {' and '.join(sorted(places))}")


def _compute(operator, args, kwargs):
    """Run on the CPU, which lacks cuDNN, and the kernels from half precision to float32."""
    if operator is aten._fft_r2c.default and args[0].dtype in (torch.float16, torch.bfloat16):
        if any(args[0].shape[axis].bit_count() != 1 for axis in args[1]):
            raise RuntimeError("cuFFT only supports sizes that are powers of two in half precision")
        return operator(args[0].float(), *args[1:])
    if operator is aten.cudnn_batch_norm.default:
        return *aten.native_batch_norm(*args), torch.empty(0, dtype=torch.uint8)
    if operator in (aten._softmax.default, aten._log_softmax.default) and args[2]:
        return operator(args[0].float(), args[1], False)
    if operator in (aten._softmax_backward_data.default, aten._log_softmax_backward_data.default):
        return operator(*args[:3], args[0].dtype).to(args[3])
    return operator(*args, **kwargs)


def _result_device(target):
    index = target.index or 0
    if index >= card.count:
        raise RuntimeError("CUDA error: invalid device ordinal")
    recomputing = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
    if recomputing or not _backward_runs.get():
        return torch.device("cuda", index)
    node = torch._C._current_autograd_node()
    return torch.device("cuda" if node and "AccumulateGrad" in node.name() else _IN_BACKWARD, index)


def _properties(*_):
    major, minor = card.capability
    return SimpleNamespace(
        name="Pretend GPU", major=major, minor=minor, total_memory=card.gibibytes * 2**30
    )


def _answer_for_the_driver():
    answers = {
        "_lazy_init": lambda: None,
        "init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: card.count,
        "current_device": lambda: 0,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90"],
        "get_device_properties": _properties,
        "get_device_name": lambda *_: _properties().name,
        "get_device_capability": lambda *_: card.capability,
        "is_bf16_supported": lambda including_emulation=True: (
            including_emulation or card.capability >= (8, 0)
        ),
        "is_current_stream_capturing": lambda: False,
        "mem_get_info": lambda *_: (_properties().total_memory,) * 2,
    }
    # The simulation draws on the CPU, so these generators only keep their states.
    generators = answers["default_generators"] = [torch.Generator() for _ in range(card.count)]
    answers["get_rng_state"] = lambda device: generators[device.index].get_state()
    answers["set_rng_state"] = lambda state, device: generators[device.index].set_state(state)
    answers["manual_seed_all"] = lambda seed: [each.manual_seed(seed) for each in generators]
    for name in ("synchronize", "set_device", "empty_cache", "reset_peak_memory_stats"):
        answers[name] = lambda *_: None
    for name in ("memory_reserved", "memory_allocated", "max_memory_allocated"):
        answers[name] = lambda *_: 0
    vars(torch.cuda).update(answers)
    torch.Tensor.pin_memory = lambda self, *_: self
    torch.accelerator.set_device_index = lambda *_: None


def _backward(tensors, grad_tensors=None, *args, _run=torch.autograd.backward, **options):
    """Stands in for `torch.autograd.backward`, which `Tensor.backward` also calls."""

    def renamed(gradient):
        if not isinstance(gradient, CudaTensor):
            return gradient
        return CudaTensor(gradient.on_host, torch.device(_IN_BACKWARD, gradient.device.index))

    gradients = _map_tensors(renamed, grad_tensors)
    token = _backward_runs.set(True)
    try:
        with torch.no_grad():
            _run(tensors, gradients, *args, **options)
    finally:
        _backward_runs.reset(token)


def _enter_thread():
    torch._C._set_only_lift_cpu_tensors(True)
    torch.autograd.set_multithreading_enabled(False)
    return _Mode()


def install():
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real card must stay out of it.
    torch._C._ensureCUDADeviceGuardSet()
    # Autograd sets up the streams of torch's one accelerator, which must then not be CUDA.
    backend_registration._setup_privateuseone_for_python_backend("unused")
    _answer_for_the_driver()
    torch.autograd.backward = _backward
    for module in (optimizer, _foreach_utils):
        module._foreach_supported_types.append(CudaTensor)

    run = threading.Thread.run

    def run_with_card(thread):
        with _enter_thread():
            run(thread)

    threading.Thread.run = run_with_card
    _enter_thread().__enter__()
