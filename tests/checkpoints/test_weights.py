import json
import pickle
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import candle_cli
from candle_cli.checkpoints.assets import Assets, bundled_models
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.encoders import pretrained
from candle_cli.errors import CandleError
from candle_cli.models.config import ModelConfig
from candle_cli.models.priors import Priors
from candle_cli.storage.records import TrainingRecord
from candle_cli.storage.torch_files import read_weights
from tests.support import ROOT, TINY_ENCODER, stir, tiny_config, write_photos


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["candle"])


def test_a_checkpoint_describes_itself_and_holds_no_encoder(weights):
    metadata = metadata_of(weights)
    assert metadata["format_version"] == 4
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


def test_the_bundled_models_keep_to_their_sizes():
    sizes = {name: path.stat().st_size for name, path in bundled_models().items()}
    assert sizes["candle-small"] < 20e6
    assert sizes["densesr-small"] < 10e6


def with_local_encoder(weights):
    """Rewrite the checkpoint as if trained with `private/dino.bin`, which is not the cached one."""
    file = Path("private/dino.bin").resolve()
    file.parent.mkdir()
    torch.save(stir(pretrained.build_untrained(TINY_ENCODER)).state_dict(), file)
    checkpoint = open_checkpoint(weights, Assets(encoder_weights=file))
    recipe = {"model": checkpoint.config.document()}
    record = TrainingRecord(recipe=recipe, started_from=TrainingRecord(recipe=recipe))
    replace(checkpoint, training=record).write(weights)
    return file


def test_a_local_encoder_is_found_again_though_its_path_is_not_stored(candle, weights):
    file = with_local_encoder(weights)
    assert b"private" not in weights.read_bytes()
    assert open_checkpoint(weights).config.encoder.file == file

    write_photos("in", ["a.png"])
    assert "note" not in candle(f"infer in -o here --weights {weights}").err
    shutil.move("private", "moved")
    with pytest.raises(CandleError, match=r"local encoder.*--encoder-weights"):
        candle_cli.load(weights)
    candle(f"infer in -o cached --weights {weights} --allow other-encoder")
    candle(f"infer in -o named --weights {weights} --encoder-weights moved/dino.bin")
    here, cached, named = (Path(out, "a.png").read_bytes() for out in ("here", "cached", "named"))
    assert here == named != cached


def test_a_replaced_encoder_file_is_not_taken_for_the_trained_one(weights):
    with_local_encoder(weights).write_bytes(b"other weights")
    with pytest.raises(CandleError, match="other-encoder"):
        open_checkpoint(weights)


def test_the_paths_of_version_1_are_used_while_they_exist(weights):
    metadata = metadata_of(weights) | {"format_version": 1}
    del metadata["local_files"]
    metadata["model"]["encoder"]["file"] = "dino.pth"
    metadata["model"]["depth"]["model"] = "./depth"
    save_file(load_file(weights), "old.safetensors", {"candle": json.dumps(metadata)})
    config = open_checkpoint("old.safetensors").config
    assert (config.encoder.file, config.depth) == (None, ModelConfig().depth)
    Path("dino.pth").touch()
    Path("depth").mkdir()
    config = open_checkpoint("old.safetensors").config
    assert (config.encoder.file, config.depth.model) == (Path("dino.pth"), "depth")


def test_integer_buffers_and_tied_weights_survive():
    def tied():
        net = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in "ab"), torch.nn.BatchNorm1d(2))
        net[1].weight = net[0].weight
        return net

    saved, loaded = tied(), tied()
    saved[2].num_batches_tracked += 2**40 + 1
    Checkpoint(tiny_config(), saved.state_dict(), TrainingRecord()).write(Path("a.safetensors"))
    weights = Checkpoint.read(Path("a.safetensors")).weights
    torch.testing.assert_close(weights, dict(saved.state_dict()), rtol=0, atol=0)
    loaded.load_state_dict(weights)
    assert loaded[1].weight is loaded[0].weight


def test_a_checkpoint_of_version_2_opens_whole():
    """Never regenerate the fixture. It is a BatchNorm that halves, as a user's own network."""
    Path("net.py").write_text(
        "import torch\ndef halver(eps):\n  return torch.nn.BatchNorm2d(3, eps)"
    )
    checkpoint = open_checkpoint(
        ROOT / "tests/fixtures/v2/own-network.safetensors", Assets(code=["net.py"])
    )
    assert checkpoint.local_files.encoder == "ab" * 32
    assert checkpoint.training.started_from.steps == 5
    assert checkpoint.weights["backbone.num_batches_tracked"] == 2**40 + 1
    image = torch.rand(1, 3, 4, 4)
    torch.testing.assert_close(
        checkpoint.build(torch.device("cpu")).network(image, Priors()), image / 2
    )


def test_a_checkpoint_opens_under_any_name(weights):
    assert open_checkpoint(weights.rename("model.pth")).config == tiny_config()


def test_average_writes_the_mean_and_declares_for_every_member(candle, weights):
    first = Checkpoint.read(weights)
    first.weights["count"] = torch.tensor(7)
    first.write(weights)
    shifted = {key: value + 1 for key, value in first.weights.items()}
    record = TrainingRecord(
        extra_data=True, used_test_inputs=True, validation={"psnr": 30}, trained_on=("ab",)
    )
    Checkpoint(first.config, shifted, record).write(Path("b.safetensors"))
    assert candle(f"average {weights} b.safetensors -o mean.safetensors --json").json["extra_data"]
    mean = Checkpoint.read(Path("mean.safetensors"))
    expected = {key: value + 0.5 for key, value in first.weights.items()}
    torch.testing.assert_close(mean.weights, expected | {"count": torch.tensor(7)})
    assert (mean.training.used_test_inputs, mean.training.validation) == (True, {})
    assert mean.training.trained_on == ("ab",)


def test_average_refuses_other_architectures_and_replaces_nothing_unasked(candle, weights):
    config = tiny_config(refinement_blocks=1)
    other = config.build(config.load_encoder()).state_dict()
    Checkpoint(config, other, TrainingRecord()).write(Path("b.safetensors"))
    both, twice = f"average {weights} b.safetensors -o", f"average {weights} {weights} -o"
    assert "refinement_blocks is 0 in one and 1" in candle(f"{both} c.safetensors", code=1).err
    assert "inputs are never replaced" in candle(f"{twice} {weights} --overwrite", code=1).err
    assert "--overwrite" in candle(f"{twice} b.safetensors", code=1).err
    candle(f"{twice} b.safetensors --overwrite")
    candle(f"average {weights} -o c.safetensors", code=2)
