"""Other people's checkpoints, as their training scripts save them."""

import argparse
import collections
import enum
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import candle_cli
from candle_cli.checkpoints.checkpoint import Checkpoint, open_checkpoint
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import to_float
from candle_cli.imaging.tensors import to_image, to_tensor
from tests.support import photo, stir

spandrel = pytest.importorskip("spandrel")


class Options(dict):
    """Like EasyDict, or Lightning's AttributeDict."""


class Phase(enum.Enum):
    TRAIN = 1


EXTRAS = {
    "epoch": 3,
    "args": argparse.Namespace(lr=1e-4, folder=Path("data"), device=torch.device("cpu")),
    "best_psnr": np.float64(21.5),
    "history": np.arange(3.0),
    "best_loss": torch.tensor(0.1),
    "hyper_parameters": Options(sizes=collections.deque([1, 2]), tags={"a"}),
    "callbacks": {Options: {"best": torch.tensor(1.0)}, Phase.TRAIN: collections.Counter("ab")},
    "optimizer": {"state": {0: {"exp_avg": torch.zeros(2)}}, "param_groups": [{"lr": 0.1}]},
}


def nafnet(**options):
    from spandrel.architectures.NAFNet import NAFNet

    return stir(NAFNet(width=4, middle_blk_num=1, enc_blk_nums=[1], dec_blk_nums=[1], **options))


def prefixed(prefix, network):
    return {prefix + key: value for key, value in network.state_dict().items()}


def assert_holds(path, network):
    expected = prefixed("backbone.network.", network)
    torch.testing.assert_close(dict(open_checkpoint(path).weights), expected, rtol=0, atol=0)


@pytest.mark.parametrize("zipped", [False, True])
def test_a_whole_pickled_module_gives_its_weights(zipped, recwarn):
    torch.save(network := nafnet(), "module.pth", _use_new_zipfile_serialization=zipped)
    recwarn.clear()
    assert_holds("module.pth", network)
    assert not recwarn.list


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from(["module.", "_orig_mod.", "net.", "model.", "netG."]), max_size=3),
    st.lists(st.sampled_from(["state_dict", "params", "model", "G", "ema"]), max_size=2),
    st.sampled_from(["a.pth", "a.pth.tar", "a.ckpt", "a.safetensors", "a"]),
    st.booleans(),
    st.sampled_from([2, 4]),
)
def test_weights_come_out_of_any_wrapper(prefixes, wrappers, name, zipped, protocol):
    network = nafnet()
    content = prefixed("".join(prefixes), network)
    for wrapper in wrappers:
        content = EXTRAS | {wrapper: content}
    with Path(name).open("wb") as file:
        torch.save(content, file, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_holds(name, network)


def test_a_whole_pickled_module_and_a_misnamed_safetensors_file_open():
    network = nafnet()
    torch.save({"model": torch.nn.DataParallel(network)}, "whole.pt")
    assert_holds("whole.pt", network)
    save_file(network.state_dict(), "weights.bin")
    assert_holds("weights.bin", network)


def test_code_beside_the_weights_is_not_run():
    class Touches:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    network = nafnet()
    torch.save({"options": Touches(), "state_dict": network.state_dict()}, "a.pth")
    assert_holds("a.pth", network)
    assert not Path("ran").exists()


def test_of_several_networks_the_average_is_taken_and_the_rest_named():
    plain, average = nafnet(), nafnet()
    torch.save({"params": plain.state_dict(), "params_ema": average.state_dict()}, "a.pth")
    assert_holds("a.pth", average)
    together = prefixed("net.", plain) | prefixed("ema.module.", average)
    torch.save({"state_dict": together | {"loss.vgg.weight": torch.zeros(1)}}, "b.ckpt")
    assert_holds("b.ckpt", average)
    with pytest.warns(UserWarning, match="took state_dict/ema.module, and left out state_dict/net"):
        candle_cli.load("b.ckpt")
    torch.save({"G_A": plain.state_dict(), "G_B": average.state_dict()}, "c.pth")
    with pytest.raises(CandleError, match=r"several networks \(G_A, G_B\)"):
        open_checkpoint("c.pth")


@pytest.mark.parametrize("architecture", ["Uformer", "Restormer", "MPRNet"])
def test_a_baseline_gives_what_spandrel_gives(architecture):
    if architecture == "Uformer":
        from spandrel.architectures.Uformer import Uformer

        network = Uformer(embed_dim=4, depths=[1] * 9, num_heads=[1] * 9)
    else:
        extra = pytest.importorskip(f"spandrel_extra_arches.architectures.{architecture}")
        small = {"dim": 8, "num_blocks": [1] * 4} if architecture == "Restormer" else {"n_feat": 8}
        network = getattr(extra, architecture)(**small)
    torch.save({"params": network.state_dict()}, "a.pth")
    open_checkpoint("a.pth").write(Path("a.safetensors"))
    image = to_float(photo(size=(45, 30)))
    expected = to_image(spandrel.ModelLoader().load_from_file("a.pth").eval()(to_tensor(image)))
    for path in ("a.pth", "a.safetensors"):
        np.testing.assert_allclose(candle_cli.load(path, device="cpu")(image), expected, atol=1e-5)


@pytest.mark.usefixtures("data")
def test_a_foreign_network_is_finetuned_into_an_ordinary_checkpoint(candle):
    network = nafnet()
    torch.save({"state_dict": prefixed("net.", network)}, "a.ckpt")
    stages = "stages=[{name='only',crop=16,steps=2,batch=2,lr=1e-4}]"
    candle(f"train data -o run --init a.ckpt --set {stages} --set model.working_size=[48,32]")
    trained = Checkpoint.read(Path("run/last.safetensors"))
    assert trained.config.network.architecture == "NAFNet"
    moved = trained.weights["backbone.network.intro.weight"] - network.intro.weight
    assert 0 < moved.abs().max() < 1e-3
    assert candle_cli.load("run/last.safetensors")(photo()).shape == (32, 48, 3)


def test_restormer_without_the_extra_package_is_named_with_its_licence(monkeypatch):
    monkeypatch.setitem(sys.modules, "spandrel_extra_arches", None)
    monkeypatch.setattr(spandrel, "MAIN_REGISTRY", spandrel.ArchRegistry())
    torch.save({"params": {"encoder_level1.0.attn.qkv_dwconv.weight": torch.zeros(1)}}, "a.pth")
    with pytest.raises(CandleError, match=r"Restormer needs .*spandrel-extra-arches.*commercial"):
        open_checkpoint("a.pth")


def scripted(path):
    torch.jit.save(torch.jit.trace(torch.nn.Conv2d(3, 3, 1), torch.zeros(1, 3, 2, 2)), path)


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("models/best.pth", b"")


def cut_off(path):
    torch.save(nafnet().state_dict(), path)
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    ("write", "message"),
    [
        (scripted, "TorchScript.*state_dict"),
        (zipped, "unpacking"),
        (cut_off, "cut off"),
        (Path.touch, "is empty"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "git-lfs"),
        (lambda path: torch.save({"my.weight": torch.zeros(1)}, path), "its keys are my.weight"),
        (lambda path: torch.save(nafnet(img_channel=1).state_dict(), path), "1 channels in"),
        (
            lambda path: torch.save(nafnet().state_dict() | {"gain": torch.zeros(1)}, path),
            "look like NAFNet's.*gain",
        ),
    ],
)
def test_a_file_that_cannot_run_gets_its_true_cause(write, message):
    write(Path("a.pth"))
    with pytest.raises(CandleError, match=f"a.pth.*{message}"):
        open_checkpoint("a.pth")


def test_a_resume_state_points_to_the_checkpoint():
    with pytest.raises(CandleError, match=r"resume state.*last\.safetensors"):
        open_checkpoint(Path(__file__).parents[1] / "fixtures/v1/run/state.pt")
