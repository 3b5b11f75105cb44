from functools import partial

import numpy as np
import pytest
import pywt
import torch
import torch.nn.functional as F

from candle_cli.models.candle.colour_frequency import SFFB, edge_map, haar_low_band
from candle_cli.models.candle.dog import DRFB
from candle_cli.models.model import Model
from candle_cli.models.priors import Priors
from candle_cli.models.restormer.block import TransformerBlock
from candle_cli.models.restormer.reference import in_reference_form, reference_block
from candle_cli.training.recipe_io import load_recipe
from tests.support import TINY_DENSESR, TINY_REFINER, stir, tiny_config

VARIANTS = {
    **{kind: {"guidance": kind} for kind in ("dog", "query", "value", "concat", "normals", "none")},
    "no bfacg": {"bfacg": False},
    "no sffb": {"sffb": False},
    "prompts": {"prompt_channels": [4, 4, 8], "refinement_blocks": 1},
    "bundled": {"stride": 2, "head": "gain", "aligned": True},
    "refiner": {"refiner": TINY_REFINER},
    "nafnet": {"kind": "nafnet", **TINY_REFINER},
    "densesr": TINY_DENSESR | {"width": 8, "drop_path": 0},
    "densesr, no geometry": TINY_DENSESR | {"width": 8, "drop_path": 0, "geometry": "none"},
}


def build(variant, size):
    config = tiny_config(**VARIANTS[variant])
    encoder = config.load_encoder()
    image = torch.rand(2, 3, *size)
    priors = Priors(encoder(image) if encoder else (), torch.randn(2, 6, *size))
    return stir(config.build(encoder)), image, priors


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_gets_a_gradient(variant):
    model, image, priors = build(variant, (32, 64))
    model(image, priors).square().mean().backward()
    idle = [name for name, p in model.named_parameters() if p.grad is None or not p.grad.any()]
    # A gate with two hidden units may have both switched off by its ReLU.
    assert [name for name in idle if "channel_gate.gate" not in name] == []
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("size", [(1, 1), (67, 21)])
@pytest.mark.parametrize("variant", ["dog", "bundled", "refiner", "normals", "densesr"])
def test_any_size_comes_back_the_same(variant, size):
    model, image, priors = build(variant, size)
    restored = model.eval()(image, priors)
    assert restored.shape == image.shape
    assert restored.isfinite().all()


@pytest.mark.parametrize("variant", ["dog", "query", "value", "concat", "densesr"])
def test_guidance_changes_the_result(variant):
    model, image, priors = build(variant, (32, 32))
    other = Priors([tokens.flip(0) for tokens in priors.semantic], priors.geometry)
    assert not torch.allclose(model.eval()(image, priors), model(image, other), atol=1e-5)


@pytest.mark.parametrize("variant", ["prompts", "query", "value"])
def test_the_fast_form_equals_the_reference_form(variant):
    model, image, priors = build(variant, (32, 48))
    expected = in_reference_form(model)(image, priors)
    torch.testing.assert_close(model(image, priors), expected, atol=1e-4, rtol=1e-4)


def gradients(forward, block, features):
    weights = [features.requires_grad_(), *block.parameters()]
    return torch.autograd.grad(forward(features).square().sum(), weights)


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("channels", "heads"), [(8, 1), (12, 2), (32, 4)])
def test_the_blocks_gradients_equal_the_reference_forms(channels, heads, checkpointing):
    block = stir(TransformerBlock(channels, heads, 2.66)).double()
    block.set_grad_checkpointing(checkpointing)
    features = torch.randn(2, channels, 9, 6).double()
    expected = gradients(partial(reference_block, block), block, features)
    torch.testing.assert_close(gradients(block, block, features), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_follows_fp32_where_sums_pass_the_range_of_fp16(dtype):
    block, features = stir(TransformerBlock(8, 2, 2.66)), torch.randn(1, 8, 48, 48)
    with torch.no_grad():
        block.attention.query.pointwise.weight *= 300
        block.attention.key.pointwise.weight *= 300
    expected = gradients(block, block, features)
    found = gradients(torch.autocast("cpu", dtype)(block), block, features)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_a_block_compiles_with_no_graph_break():
    block, features = stir(TransformerBlock(8, 2, 2.66)), torch.randn(1, 8, 8, 8)
    mixed = torch.autocast("cpu", torch.bfloat16)
    compiled = torch.compile(block, backend="eager", fullgraph=True)
    torch.testing.assert_close(
        gradients(mixed(compiled), block, features), gradients(mixed(block), block, features)
    )


def test_shuffling_the_tokens_changes_the_output_of_the_color_network():
    config = load_recipe("color").model
    model, image = stir(Model(config.network.build(32)), 0.02).eval(), torch.rand(1, 3, 32, 32)
    tokens = F.normalize(torch.randn(4, 32, 16), dim=1)
    with torch.no_grad():
        plain, shuffled = (
            model(image, Priors(layers.view(4, 1, 32, 4, 4).unbind()))
            for layers in (tokens, tokens[..., torch.randperm(16)])
        )
    assert (plain - shuffled).abs().max() > 1e-2


def test_the_haar_low_band_is_pywavelets():
    features = torch.randn(1, 2, 6, 8)
    expected = pywt.dwt2(features.numpy(), "haar")[0]
    np.testing.assert_allclose(haar_low_band(features), expected, atol=1e-6)


@torch.no_grad()
def test_sffb_gates_the_low_band_and_keeps_each_detail_band():
    layer, skip = stir(SFFB(2)), torch.randn(1, 2, 6, 8)
    low, details = pywt.dwt2(skip.numpy(), "haar")
    new_low, new_details = pywt.dwt2(layer(skip).numpy(), "haar")
    gate = layer.gate(torch.from_numpy(low)).sigmoid().numpy()
    np.testing.assert_allclose(new_low, low * gate, atol=1e-5)
    np.testing.assert_allclose(new_details, details, atol=1e-5)


def test_the_edge_map_finds_a_step():
    features = torch.zeros(1, 2, 4, 8)
    features[..., 4:] = 1
    edges = edge_map(features)[0, 0, 0]
    assert edges[3:5].min() > 0.99
    assert edges[[0, 1, 6, 7]].max() < 0.01


def test_drfb_starts_as_the_identity():
    features = torch.randn(1, 8, 4, 4)
    assert torch.equal(DRFB(8, 2)(features, torch.randn(1, 8, 3, 3)), features)


def test_a_window_sees_its_own_part_of_the_priors():
    whole = torch.rand(1, 2, 8, 16)
    right_half = Priors(windows=torch.tensor([[0.5, 0, 0.5, 1]]))
    torch.testing.assert_close(right_half.aligned(whole, (8, 8)), whole[..., 8:])


def test_the_color_recipe_costs_what_the_paper_says(candle):
    info = candle("info color --json").json
    assert info["gmacs"] == pytest.approx(23.52, rel=0.1)
    assert info["encoder"]["layers"] == [6, 12, 18, 24]
    assert info["encoder"]["parameters"] == pytest.approx(303e6, rel=0.01)
    assert info["refiner"]["gmacs"] > 0
    assert {"guidance", "bfacg", "sffb", "prompt"} <= info["parts"].keys()
