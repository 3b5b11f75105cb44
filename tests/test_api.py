import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import candle_cli
from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import convert, to_float
from candle_cli.metrics.fidelity import psnr
from candle_cli.models.config import ModelConfig
from candle_cli.storage.records import TrainingRecord
from tests.support import TINY_ENCODER, photo, write_photos

OWN_NETWORK = """\
from pathlib import Path
from torch import nn

Path("imported").touch()

class Half(nn.Module):
    def forward(self, image):
        return image / 2
"""


class Half(nn.Module):
    def forward(self, image):
        return image / 2


def test_importing_the_package_imports_no_torch():
    program = "import sys, candle_cli; candle_cli.score; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
    assert all(getattr(candle_cli, name) for name in candle_cli.__all__)
    assert set(candle_cli.__all__) <= set(dir(candle_cli))
    assert not hasattr(candle_cli, "absent")


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32, np.float64])
def test_an_array_keeps_its_type_and_may_have_negative_strides(weights, dtype):
    restore, image = candle_cli.load(weights), photo(size=(70, 50))
    flipped = convert(image, dtype)[:, ::-1, ::-1]
    assert min(flipped.strides) < 0
    result = restore(flipped)
    assert result.dtype == dtype
    assert psnr(convert(result, np.uint8), restore(image[:, ::-1, ::-1].copy())) > 50


def test_a_path_gives_what_its_pixels_give():
    write_photos(".", ["a.png"])
    restore = candle_cli.load(Half())
    for path in ("a.png", Path("a.png")):
        np.testing.assert_array_equal(restore(path), restore(photo()))
    with pytest.raises(CandleError, match=r"b\.png"):
        restore("b.png")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("shape", [(3, 20, 30), (2, 3, 20, 30)])
def test_tensors_keep_their_shape_and_type(shape, dtype):
    images = 2 * torch.randint(128, shape)
    images = (images / 256 if dtype.is_floating_point else images).to(dtype)
    result = candle_cli.load(Half())(images.requires_grad_(dtype.is_floating_point))
    torch.testing.assert_close(result, (images.detach() / 2).to(dtype))


def test_a_module_runs_in_evaluation_mode_and_is_left_as_it_was():
    network = nn.Sequential(nn.BatchNorm2d(3), nn.Dropout())
    network[1].eval()
    restore = candle_cli.load(network, mode="tiled", tta="flips", tile=32, working_size=(48, 32))
    image = photo(size=(100, 70))
    np.testing.assert_array_equal(restore(image), image)
    assert [module.training for module in network.modules()] == [True, True, False]
    assert network[0].num_batches_tracked == 0
    nn.init.constant_(network[0].weight, 0.5)  # It is not a copy.
    assert psnr(restore(to_float(image)), to_float(image) / 2) > 45


def test_a_module_may_ask_for_tokens_and_normals():
    class Asking(nn.Module):
        uses_geometry = "normals"

        def forward(self, image, priors):
            self.seen = priors.semantic[0].shape[1], priors.geometry.shape
            return image

    network = Asking()
    restore = candle_cli.load(network, encoder=TINY_ENCODER)
    with pytest.raises(CandleError, match="map_file="):
        restore(photo())
    restore(photo(), write_photos(".", ["normals.png"]) / "normals.png")
    assert network.seen == (64, (1, 3, 32, 48))


def test_a_checkpoint_imports_only_the_code_that_it_is_given():
    source = Path("my_net.py").resolve()
    source.write_text(OWN_NETWORK)
    config = ModelConfig.parse({"network": {"kind": f"{source}:Half"}}, "test")
    Checkpoint(config, {}, TrainingRecord()).write(Path("own.safetensors"))
    assert bytes(source) not in Path("own.safetensors").read_bytes()
    with pytest.raises(CandleError, match=r"my_net\.py.*code="):
        candle_cli.load("own.safetensors")
    assert not Path("imported").exists()
    image = to_float(photo())
    np.testing.assert_allclose(candle_cli.load("own.safetensors", code=source)(image), image / 2)


@pytest.mark.usefixtures("data")
def test_training_the_pairs_and_scoring_work_together_and_print_nothing(capsys):
    candle_cli.train("data", "run", "tiny.toml", overrides=["stages.*.steps=1"])
    inputs, gt = candle_cli.PairedDataset("data", "val")[0]
    assert candle_cli.load("run/last.safetensors")(inputs).shape == gt.shape
    assert candle_cli.score("data/gt", "data/gt", metrics="ssim")["mean"]["ssim"] == pytest.approx(
        1
    )
    assert capsys.readouterr().out == ""


def test_train_warns_and_reads_the_environment_as_the_command_does(monkeypatch):
    def run_training(*_, options, progress, **__):
        progress.notice(f"the weights are in {options.metric_weights}")

    monkeypatch.setattr("candle_cli.training.setup.run_training", run_training)
    monkeypatch.setenv("CANDLE_METRIC_WEIGHTS", "offline")
    with pytest.warns(UserWarning, match="the weights are in offline"):
        candle_cli.train("data", "run", "smoke")
    with pytest.raises(CandleError, match="did you mean resume"):
        candle_cli.train("data", "run", "smoke", resum=True)


def test_edited_code_loads_only_if_it_is_allowed():
    Path("my_net.py").write_text(OWN_NETWORK)
    config = ModelConfig.parse({"network": {"kind": "my_net.py:Half"}}, "test")
    Checkpoint(config.with_code(["my_net.py"]), {}, TrainingRecord()).write(Path("own.safetensors"))
    Path("my_net.py").write_text(OWN_NETWORK.replace("/ 2", "/ 4"))
    with pytest.raises(CandleError, match="edited-code"):
        candle_cli.load("own.safetensors", code="my_net.py")
    restore = candle_cli.load("own.safetensors", code="my_net.py", allow="edited-code")
    np.testing.assert_allclose(restore(to_float(photo())), to_float(photo()) / 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: candle_cli.load(Half().state_dict() | {"a": 1}), "nn.Module"),
        (lambda: candle_cli.load(encoder=TINY_ENCODER), "its own encoder"),
        (lambda: candle_cli.load(Half(), mode="fast"), "mode"),
        (lambda: candle_cli.load(Half())(torch.zeros(8, 8, 3)), "B×3×H×W"),
        (lambda: candle_cli.load(Half())(torch.full((3, 8, 8), 255.0)), "between 0 and 1"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(CandleError, match=message):
        call()
