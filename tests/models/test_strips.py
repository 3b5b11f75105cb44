"""The strip form must be fast, equal to the published block, and hide no hook or edit."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from candle_cli.checkpoints.checkpoint import open_checkpoint
from candle_cli.models.layers import ChannelNorm
from candle_cli.models.restormer import strips
from candle_cli.models.restormer.block import TransformerBlock
from candle_cli.models.restormer.layers import GDFN, MDTA
from candle_cli.models.restormer.reference import reference_block
from candle_cli.models.restormer.strips import StripBlock, convert_to_strips
from tests.support import stir


@pytest.fixture(autouse=True, scope="module")
def tiny_strips():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(strips, "STRIP_VALUES", 16)
        yield


def one_block(heads=2):
    return stir(nn.Sequential(TransformerBlock(16, heads, 2.66)))


@given(st.integers(2, 30), st.integers(3, 20), st.sampled_from([1, 2, 4]))
def test_strips_equal_the_reference_form(height, width, heads):
    network, features = one_block(heads), torch.randn(2, 16, height, width)
    expected = reference_block(network[0], features).detach()
    convert_to_strips(network)
    with pytest.MonkeyPatch.context() as patch, torch.inference_mode():
        patch.delattr(TransformerBlock, "compute")  # Only the strips are left to give a result.
        torch.testing.assert_close(network(features), expected, atol=1e-4, rtol=1e-4)


def test_every_block_of_the_bundled_model_is_converted_and_keeps_its_keys():
    checkpoint = open_checkpoint("candle-small")
    network = checkpoint.build(torch.device("cpu")).network
    kinds = {type(each) for each in network.modules() if isinstance(each, TransformerBlock)}
    assert kinds == {StripBlock}
    assert network.state_dict().keys() == checkpoint.weights.keys()


@pytest.mark.parametrize("when", ["before conversion", "after conversion", "for all modules"])
def test_a_forward_hook_on_the_attention_sees_the_real_activations(when):
    network, features, seen = one_block(), torch.randn(1, 16, 12, 8), []
    attention = network[0].attention
    expected = attention(network[0].attention_norm(features), None).detach()

    def hook(module, inputs, output):
        if module is attention:
            seen.append(output)

    if when != "before conversion":
        convert_to_strips(network)
    is_global = when == "for all modules"
    register = (
        nn.modules.module.register_module_forward_hook
        if is_global
        else attention.register_forward_hook
    )
    with register(hook):
        convert_to_strips(network)
        with torch.inference_mode():
            network(features)
    torch.testing.assert_close(seen, [expected])


@pytest.mark.parametrize("edited", [GDFN, MDTA, ChannelNorm, TransformerBlock])
def test_an_edit_to_the_code_of_a_layer_is_honoured(monkeypatch, edited):
    network, features = one_block(), torch.randn(1, 16, 12, 8)
    method = "compute" if edited is TransformerBlock else "forward"
    unedited, original = network(features), getattr(edited, method)
    monkeypatch.setattr(edited, method, lambda *inputs: original(*inputs).tanh())
    expected = network(features)
    assert not torch.allclose(expected, unedited, atol=1e-2)
    convert_to_strips(network)
    with torch.inference_mode():
        torch.testing.assert_close(network(features), expected)


@pytest.mark.parametrize("after_conversion", [False, True])
def test_a_replaced_layer_is_honoured(after_conversion):
    network, features = one_block(), torch.randn(1, 16, 12, 8)
    if after_conversion:
        convert_to_strips(network)
    network[0].feed_forward = nn.Conv2d(16, 16, 1)
    expected = network(features)
    convert_to_strips(network)
    with torch.inference_mode():
        torch.testing.assert_close(network(features), expected)
