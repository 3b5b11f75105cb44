import json
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from candle_cli.checkpoints.bundled import bundled_models
from candle_cli.checkpoints.store import Checkpoint
from candle_cli.encoders import pretrained
from candle_cli.encoders.dino import Encoder, EncoderConfig
from candle_cli.errors import CandleError
from candle_cli.runtime.weight_files import read_weights
from tests.support import TINY_ENCODER, write_photos

DINOV3_SMALL = "vit_small_patch16_dinov3.lvd1689m"


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["candle"])


def test_a_checkpoint_describes_itself_and_holds_no_encoder(weights):
    metadata = metadata_of(weights)
    assert metadata["format_version"] == 2
    assert metadata["model"]["network"]["widths"] == [8, 8, 16, 16]
    assert metadata["model"]["encoder"]["name"] == TINY_ENCODER
    assert all(key.startswith("backbone.") for key in load_file(weights))


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-100])


def foreign(path):
    save_file({"weight": torch.zeros(2)}, path)


def newer(path):
    metadata = metadata_of(path) | {"format_version": 99, "novelty": 1}
    save_file({"weight": torch.zeros(2)}, path, {"candle": json.dumps(metadata)})


def incomplete(path):
    checkpoint = Checkpoint.read(path)
    del checkpoint.weights["backbone.stem.weight"]
    checkpoint.write(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_off, "cut off"),
        (foreign, "candle"),
        (newer, "upgrade candle"),
        (incomplete, "stem.weight is missing"),
        (Path.unlink, "candle-small"),
    ],
)
def test_a_bad_checkpoint_gets_a_short_message(candle, weights, damage, message):
    write_photos("in", ["a.png"])
    damage(weights)
    error = candle("infer in -o out --weights tiny.safetensors", code=1).err
    assert message in error
    assert len(error.splitlines()) <= 2
    assert not Path("out/a.png").exists()


class Payload:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("zipped", [True, False])
def test_pytorch_files_of_both_ages_open(tmp_path, zipped):
    saved = torch.nn.BatchNorm2d(3).state_dict()
    saved["turned"] = torch.nn.Parameter(torch.arange(6.0).view(2, 3).T)
    torch.save(saved, tmp_path / "model.pth", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_weights(tmp_path / "model.pth"), dict(saved), rtol=0, atol=0)


@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        partial(torch.save, _use_new_zipfile_serialization=False),
        lambda content, name: Path(name).write_bytes(pickle.dumps(content)),
    ],
    ids=["zip", "before zip", "plain pickle"],
)
def test_code_in_a_pickle_is_not_run(candle, save):
    write_photos("in", ["a.png"])
    save({"state_dict": Payload()}, "model.pth")
    assert "more than tensors" in candle("infer in -o out --weights model.pth", code=1).err
    assert not Path("ran").exists()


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


def test_the_bundled_models_keep_to_their_sizes():
    sizes = {name: path.stat().st_size for name, path in bundled_models().items()}
    assert sizes["candle-small"] < 20e6
    assert sizes["densesr-small"] < 10e6
