"""The TF32 switch only sets torch's flags, so it can be tested without a GPU."""

import pytest
import torch
from torch import backends

from candle_cli.runtime.devices import tf32
from candle_cli.training.memory import random_batch
from tests.runs import tiny_trainer

CUDA = torch.device("cuda")
CALLERS = {
    "default": lambda: None,
    "NVIDIA's container": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "medium": lambda: torch.set_float32_matmul_precision("medium"),
    "newer matmul": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "newer convolution": lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
}


def older(read):
    try:
        return read()
    except RuntimeError:
        return "raises"


def settings():
    return (
        older(torch.get_float32_matmul_precision),
        older(lambda: backends.cudnn.allow_tf32),
        backends.cuda.matmul.fp32_precision,
        backends.cudnn.conv.fp32_precision,
        backends.cudnn.benchmark,
    )


@pytest.mark.parametrize("caller", CALLERS)
def test_tf32_is_forced_on_and_off_and_the_callers_settings_come_back(caller):
    with tf32(CUDA, enabled=False):  # This undoes the caller's change after the test.
        backends.cudnn.allow_tf32 = True
        CALLERS[caller]()
        before = settings()
        with tf32(CUDA, enabled=True):
            assert settings() == ("high", True, "tf32", "tf32", True)
        assert settings() == before
        with tf32(CUDA, enabled=False):
            assert settings() == ("highest", False, "ieee", "ieee", False)
        assert settings() == before


@pytest.mark.usefixtures("data")
def test_a_step_keeps_tf32_out_of_the_loss_even_where_it_is_on_by_default(monkeypatch):
    trainer, seen = tiny_trainer(), {}
    monkeypatch.setattr("candle_cli.training.trainer.tf32", lambda _, **how: tf32(CUDA, **how))
    real_loss = type(trainer.loss).__call__

    def note(name):
        seen[name] = torch.get_float32_matmul_precision()

    def loss(*arguments):
        note("loss")
        values = real_loss(*arguments)
        values.register_hook(lambda _: note("its gradient"))
        return values

    monkeypatch.setattr(type(trainer.loss), "__call__", loss)
    trainer.model.register_forward_hook(lambda *_: note("network"))
    with tf32(CUDA, enabled=True):
        batch = random_batch(trainer.recipe, 32, 1, trainer.device)
        trainer.train_step([batch], {"backbone": 1e-3}, 0)
    assert seen == {"network": "high", "loss": "highest", "its gradient": "highest"}
