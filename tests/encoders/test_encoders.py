from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import Encoder, EncoderConfig, pooled_features
from candle_cli.errors import CandleError
from candle_cli.training.continuation import starting_recipe
from tests.support import TINY_ENCODER, stir, tiny_config

DINOV3_SMALL = "vit_small_patch16_dinov3.lvd1689m"
THEIR_DINOV3 = "facebook/dinov3-vits16-pretrain-lvd1689m"


@pytest.mark.usefixtures("offline", "data")
def test_a_refused_dinov3_offers_a_file_or_dinov2(candle):
    error = candle("train data -o run --recipe color", code=1).err
    assert "dinov3" in error
    assert "--encoder-weights" in error
    assert "DINOv2" in error
    assert len(error.splitlines()) == 2
    assert not Path("run/last.safetensors").exists()


def test_dinov3_loads_from_a_local_file():
    saved = pretrained.build_untrained(DINOV3_SMALL).state_dict()
    save_file(saved, "dino.safetensors")
    encoder = Encoder.load(EncoderConfig(name=DINOV3_SMALL, file=Path("dino.safetensors")))
    assert torch.equal(encoder.network.cls_token, saved["cls_token"])
    maps = encoder(torch.rand(1, 3, 32, 48))
    assert [tuple(tokens.shape) for tokens in maps] == [(1, 384, 2, 3)] * 4
    torch.testing.assert_close(maps[0].norm(dim=1), torch.ones(1, 2, 3))


def test_another_encoders_file_is_refused():
    config = EncoderConfig(name="vit_tiny_patch16_224", file=pretrained.offline_path(TINY_ENCODER))
    with pytest.raises(CandleError, match="does not hold vit_tiny_patch16_224"):
        Encoder.load(config)


@torch.no_grad()
def test_dinov2_small_equals_transformers_own():
    transformers = pytest.importorskip("transformers")
    theirs = transformers.Dinov2Model.from_pretrained(pretrained.DINOV2_SMALL)
    ours = pretrained.load_pretrained(pretrained.DINOV2_SMALL)
    tokens = torch.randn(1, 5, 384)
    expected = theirs.layernorm(theirs.encoder(tokens).last_hidden_state)
    torch.testing.assert_close(ours.norm(ours.blocks(tokens)), expected, atol=1e-3, rtol=1e-3)
    assert torch.equal(ours.pos_embed, theirs.embeddings.position_embeddings)


def assert_same_tokens(encoder, theirs, side=(48, 80)):
    image = torch.rand(1, 3, *side)
    with torch.no_grad():
        states = theirs(pretrained.normalise(image, encoder.network), output_hidden_states=True)
    for layer, tokens in zip(encoder.layers[:3], encoder(image), strict=False):
        expected = states.hidden_states[layer][:, -tokens[0, 0].numel() :]
        torch.testing.assert_close(
            tokens.flatten(2).mT, F.normalize(expected, dim=2), atol=1e-4, rtol=0
        )
    with torch.no_grad():
        last = encoder.network.forward_features(pretrained.normalise(image, encoder.network))
    torch.testing.assert_close(last, states.last_hidden_state, atol=1e-4, rtol=0)


def their_dinov3(**options):
    transformers = pytest.importorskip("transformers")
    config = transformers.DINOv3ViTConfig(num_register_tokens=4, **options)
    return stir(transformers.DINOv3ViTModel(config), 0.02).eval()


def test_dinov3_from_transformers_gives_its_tokens_by_name_folder_and_file(monkeypatch):
    theirs = their_dinov3()
    theirs.save_pretrained("dino")
    hub = {(THEIR_DINOV3, "model.safetensors"): "dino/model.safetensors"}
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *asked, **_: hub[asked])
    assert_same_tokens(Encoder.load(EncoderConfig(name=THEIR_DINOV3)), theirs)
    assert_same_tokens(Encoder.load(EncoderConfig(name=DINOV3_SMALL, file="dino")), theirs)
    for path in ("dino", "dino/model.safetensors"):
        assert EncoderConfig(name=path) == EncoderConfig(name=THEIR_DINOV3, file=path)


def test_last_normed_tokens_are_the_hidden_states_of_the_authors_transformers():
    """Up to release 4.56, the last of the hidden states had passed the final LayerNorm."""
    theirs, image = their_dinov3(), torch.rand(1, 3, 48, 80)
    theirs.save_pretrained("dino")
    encoder = Encoder.load(EncoderConfig(name="dino", tokens="last-normed"))
    with torch.no_grad():
        states = theirs(pretrained.normalise(image, encoder.network), output_hidden_states=True)
    expected = [*states.hidden_states[3:10:3], states.last_hidden_state]
    for tokens, state in zip(encoder(image), expected, strict=True):
        torch.testing.assert_close(
            tokens.flatten(2).mT, F.normalize(state[:, 5:], dim=2), atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("recipe", ["color", "white", "ablation"])
def test_the_papers_recipes_have_its_tokens_but_weights_keep_their_own(recipe, weights):
    def tokens(init, *overrides):
        return starting_recipe(
            recipe, init, ["stages.*.crop=32", *overrides], ()
        ).model.encoder.tokens

    init = Checkpoint.read(weights)
    assert (tokens(None), tokens(init)) == ("last-normed", "unit")
    assert tokens(init, "model.encoder.tokens=normed") == "normed"
    assert starting_recipe("ablation", init, ["stages.*.crop=32"], ()).model == init.config
    plain = replace(init, config=tiny_config(kind="nafnet"))
    assert starting_recipe("ablation", plain, ["stages.*.crop=32"], ()).model == plain.config


def test_a_gated_dinov3_in_shards_gives_its_tokens():
    theirs = their_dinov3(use_gated_mlp=True, hidden_act="silu")
    theirs.save_pretrained("dino", max_shard_size="60MB")
    assert_same_tokens(Encoder.load(EncoderConfig(name="dino")), theirs)


def test_dinov2_with_registers_from_transformers_gives_its_tokens():
    transformers = pytest.importorskip("transformers")
    config = transformers.Dinov2WithRegistersConfig(
        hidden_size=384, num_attention_heads=6, patch_size=14, image_size=518
    )
    theirs = stir(transformers.Dinov2WithRegistersModel(config), 0.02).eval()
    theirs.save_pretrained("dino")
    assert_same_tokens(Encoder.load(EncoderConfig(name="dino")), theirs, (42, 70))


@torch.no_grad()
def test_dinov3s_convnext_from_transformers_gives_its_tokens():
    transformers = pytest.importorskip("transformers")
    theirs = stir(transformers.DINOv3ConvNextModel(transformers.DINOv3ConvNextConfig()), 0.02)
    theirs.save_pretrained("dino")
    ours, image = Encoder.load(EncoderConfig(name="dino")).network, torch.randn(1, 3, 64, 96)
    tokens = ours.head.norm(ours.forward_features(image)).flatten(2).mT
    expected = theirs.eval()(image).last_hidden_state[:, 1:]
    torch.testing.assert_close(tokens, expected, atol=1e-4, rtol=0)


def test_metas_dinov3_keeps_its_biases_and_prints_nothing(capsys):
    source = stir(pretrained.build_untrained(DINOV3_SMALL, qkv_bias=True), 0.02)
    saved = {
        key.replace("reg_token", "storage_tokens")
        .replace("gamma_1", "ls1.gamma")
        .replace("gamma_2", "ls2.gamma"): value
        for key, value in source.state_dict().items()
    }
    for block in (f"blocks.{number}.attn" for number in range(12)):
        query, value = saved.pop(f"{block}.q_bias"), saved.pop(f"{block}.v_bias")
        saved[f"{block}.qkv.bias"] = torch.cat([query, 0 * query, value])
        saved[f"{block}.qkv.bias_mask"] = torch.ones(3 * 384)
    saved |= {"mask_token": torch.zeros(1, 384), "rope_embed.periods": torch.ones(16)}
    torch.save(saved, "dinov3_vits16.pth")
    loaded = pretrained.load_pretrained(DINOV3_SMALL, Path("dinov3_vits16.pth"))
    torch.testing.assert_close(loaded.state_dict(), source.state_dict(), atol=0, rtol=0)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "not_found", [{}, {"X-Error-Code": "EntryNotFound"}], ids=["mirror", "hub"]
)
def test_clip_is_downloaded_under_the_name_that_its_repository_uses(hub, not_found):
    hub.not_found_headers = not_found
    hub.files["timm/vit_base_patch16_clip_224.openai", "open_clip_model.safetensors"] = b"weights"
    assert pretrained.find_encoder_weights(pretrained.CLIP).read_bytes() == b"weights"


def test_the_encoder_stays_out_of_fp16():
    encoder, image = Encoder.load(EncoderConfig(name=TINY_ENCODER)), torch.rand(1, 3, 32, 32)
    encoder.network.patch_embed.proj.bias += 1e5  # Beyond fp16, as DINOv3's activations are.
    with torch.autocast("cpu", torch.float16):
        mixed = encoder(image)
    torch.testing.assert_close(mixed, encoder(image), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "width"),
    [
        ("convnext_tiny.dinov3_lvd1689m", 768),
        ("vit_base_patch16_siglip_224.webli", 768),
        ("swin_tiny_patch4_window7_224", 768),
        ("densenet121", 1024),
    ],
)
def test_any_timm_encoder_gives_four_maps_of_one_shape(name, width):
    with torch.device("meta"):
        encoder = Encoder.untrained(EncoderConfig(name=name))
        assert [tokens.shape for tokens in encoder(torch.empty(2, 3, 48, 80))] == [
            (2, width, 3, 5)
        ] * 4
        assert pooled_features(encoder.network, torch.empty(2, 3, 64, 64)).shape == (2, width)


@pytest.mark.parametrize("name", ["test_convnext", "test_resnet"])
def test_a_pyramid_gives_its_stages_on_one_grid_and_stays_frozen(name):
    import timm

    source = stir(timm.create_model(name), 0.02).eval()
    torch.save({"state_dict": torch.nn.DataParallel(source).state_dict()}, "pyramid.pth")
    encoder = Encoder.load(EncoderConfig(name=name, file="pyramid.pth")).train()
    image = torch.rand(1, 3, 64, 96)
    with torch.no_grad():
        stages = source.forward_intermediates(pretrained.normalise(image, source))[1][-4:]
    expected = F.normalize(F.avg_pool2d(stages[1], 2))
    tokens = encoder(image)[1]
    torch.testing.assert_close(tokens[:, : expected.shape[1]], expected, atol=1e-5, rtol=0)
    assert not tokens[:, expected.shape[1] :].any()


@pytest.mark.usefixtures("data")
def test_a_model_trains_and_runs_with_convnext(candle):
    save_file(pretrained.build_untrained("test_convnext").state_dict(), "convnext.safetensors")
    encoder = "model.encoder={name='test_convnext',file='convnext.safetensors'}"
    candle(f"train data -o run --recipe tiny.toml --set {encoder}")
    ran = candle("infer data/input -o out --weights run/last.safetensors --json")
    assert len(ran.json["written"]) == 8
