"""Ways to run the same training step faster: TF32, cuDNN's tuning, and compilation."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from candle_cli.models.layers import CheckpointedBlock
from candle_cli.models.model import Model

_COMPILED_FORMS = 256
"""One for each width of block in each stage. torch would stop compiling after 8."""


@contextmanager
def tuned(device: torch.device) -> Iterator[None]:
    """For the network's passes over crops, whose shapes repeat.

    cuDNN times its kernels, and fp32 products use TF32, as fp32 convolutions do by default.
    Keep the loss outside: SSIM's variances are small differences that TF32 would round away.
    """
    if device.type != "cuda":
        yield
        return
    before = torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before[0]
        torch.set_float32_matmul_precision(before[1])


def compile_blocks(model: Model) -> None:
    """Blocks of one width share their code, so this is quicker than compiling a whole network."""
    config = torch._dynamo.config
    config.cache_size_limit = config.accumulated_cache_size_limit = _COMPILED_FORMS
    for part in model.children():
        blocks: list[torch.nn.Module] = [
            module for module in part.modules() if isinstance(module, CheckpointedBlock)
        ]
        for module in blocks or [part]:
            module.compile(dynamic=False)
