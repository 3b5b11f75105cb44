"""No metric may change when a GPU runs convolutions and matrix products in TF32."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from candle_cli.imaging.tensors import CPU
from candle_cli.metrics.perceptual import LpipsDistance
from candle_cli.metrics.torch_metrics import ON_DEVICE, tensor_ssim
from candle_cli.runtime.devices import tf32
from tests.support import photo, tinted

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "matmul", "convolution", "convolution_backward"}


class Tf32(TorchDispatchMode):
    """Rounds the float32 operands of every product to a mantissa of 10 bits, as TF32 does."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in PRODUCTS:
            args = tree_map_only(torch.Tensor, self.rounded, args)
        return operator(*args, **kwargs or {})

    @staticmethod
    def rounded(tensor):
        if tensor.dtype != torch.float32:
            return tensor
        return ((tensor.view(torch.int32) + 2**12) & -(2**13)).view(torch.float32)


def ssim_by_convolution(a, b):
    """The textbook form."""
    taps = (torch.arange(-5, 6, dtype=a.dtype).square() / -4.5).softmax(0)
    window = torch.outer(taps, taps).expand(3, 1, 11, 11)
    x, y, xx, yy, xy = (F.conv2d(each, window, groups=3) for each in (a, b, a * a, b * b, a * b))
    numerator = (2 * x * y + 1e-4) * (2 * (xy - x * y) + 9e-4)
    return (numerator / ((x * x + y * y + 1e-4) * (xx + yy - x * x - y * y + 9e-4))).mean()


def value_and_gradient(ssim, result, gt):
    result = result.clone().requires_grad_()
    value = ssim(result, gt)
    return value.item(), torch.autograd.grad(value, result)[0]


def test_the_ssim_loss_and_its_gradient_are_unharmed():
    gt = torch.linspace(0.7, 0.9, 48).expand(2, 3, 32, 48)  # Bright, flat areas suffer most.
    result = gt + 0.005 * torch.randn(gt.shape)
    exact, exact_gradient = value_and_gradient(ssim_by_convolution, result.double(), gt.double())

    def errors(ssim):
        with Tf32():
            value, gradient = value_and_gradient(ssim, result, gt)
        return abs(value - exact), (gradient - exact_gradient).norm() / exact_gradient.norm()

    value_error, gradient_error = errors(tensor_ssim)
    assert value_error < 1e-4
    assert gradient_error < 1e-3
    assert errors(ssim_by_convolution)[1] > 0.1  # The rounding does harm the textbook form.


@pytest.mark.parametrize("metric", ON_DEVICE)
def test_the_validation_metrics_are_unharmed(metric):
    pair = tinted(photo()), photo()
    with Tf32():
        value = ON_DEVICE[metric](*(torch.from_numpy(image).permute(2, 0, 1) for image in pair))
    assert value.item() == pytest.approx(metric()(*pair), abs=1e-5)


def test_lpips_turns_tf32_off_and_restores_the_callers_setting(metric_weights, monkeypatch):
    gpu = torch.device("cuda")  # The settings exist without a GPU too.
    monkeypatch.setattr("candle_cli.metrics.perceptual.tf32", lambda _, **on: tf32(gpu, **on))
    convolutions, seen = torch.backends.cudnn.conv, set()
    lpips = LpipsDistance(metric_weights, CPU)
    for layer in lpips.network.modules():
        layer.register_forward_hook(lambda *_: seen.add(convolutions.fp32_precision))
    rnn = torch.backends.cudnn.rnn
    before = convolutions.fp32_precision, rnn.fp32_precision
    # With two different values, torch's older flag `allow_tf32` raises when it is read.
    convolutions.fp32_precision, rnn.fp32_precision = "tf32", "ieee"
    try:
        lpips(photo(1), photo(2))
        assert (seen, convolutions.fp32_precision) == ({"ieee"}, "tf32")
    finally:
        convolutions.fp32_precision, rnn.fp32_precision = before
