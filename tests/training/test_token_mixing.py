from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from candle_cli.imaging.tensors import CPU
from candle_cli.models.priors import Priors
from candle_cli.runtime.seeds import seeded
from candle_cli.training.tokens import mix_mean_tokens
from tests.runs import TRAIN, column, last


@given(st.integers(1, 5), st.floats(0, 1), st.integers(0, 1000))
def test_mixed_tokens_keep_their_shapes_and_lengths(count, most, seed):
    with seeded(seed, CPU):
        layers = [torch.randn(count, 8, 3, 4) * 5, F.normalize(torch.randn(count, 8, 3, 4))]
        mixed = mix_mean_tokens(Priors(layers), most).semantic
    for before, after in zip(layers, mixed, strict=True):
        torch.testing.assert_close(after.norm(dim=1), before.norm(dim=1))


@pytest.mark.parametrize("most", [0.25, 1])
def test_a_mean_token_moves_towards_another_images_by_the_same_fraction_in_each_layer(most):
    # All the tokens of image n are the nth unit vector.
    tokens = torch.eye(200)[..., None, None].expand(-1, -1, 2, 2)
    with seeded(0, CPU):
        first, second = mix_mean_tokens(Priors([tokens, -tokens]), most).semantic
    torch.testing.assert_close(second, -first)
    shares = F.normalize(first[..., 0, 0], p=1)
    assert ((shares > 0).sum(1) <= 2).all()
    moved = 1 - shares.diagonal()
    assert 0.9 * most < moved.max() <= most
    assert moved.mean() == pytest.approx(most / 2, rel=0.15)


@pytest.mark.usefixtures("data")
def test_token_mixing_changes_training_but_not_validation(candle):
    candle(f"{TRAIN} -o plain")
    candle(f"{TRAIN} -o mixed --set data.token_mixing=1")
    plain, mixed = last("plain").weights, last("mixed").weights
    assert not all(torch.equal(plain[name], mixed[name]) for name in plain)

    for most in (0, 1):
        candle(
            f"{TRAIN} -o from{most} --init plain/last.safetensors --set data.token_mixing={most}"
        )
    assert column("from0", "psnr")[0] == column("from1", "psnr")[0]


@pytest.mark.usefixtures("data")
@pytest.mark.parametrize("flags", ["", "--dry-run", "--dry-run --memory 24"])
def test_token_mixing_is_refused_if_there_is_no_other_image_to_mix_with(candle, flags):
    settings = "--set data.token_mixing=1 --set stages.second.micro_batch=1"
    ran = candle(f"{TRAIN} -o run {settings} {flags}", code=1)
    assert "several images in a micro-batch, but stage second has one" in ran.err
    assert not Path("run/state.pt").exists()
