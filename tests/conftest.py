import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from filelock import FileLock
from hypothesis import settings
from safetensors.torch import save_file

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.cli.app import run
from candle_cli.encoders import pretrained
from candle_cli.storage.records import TrainingRecord
from tests.fake_hub import hub  # noqa: F401
from tests.support import TINY_ENCODER, TINY_RECIPE, stir, tiny_config, write_pairs

settings.register_profile("quick", max_examples=25, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

# A shell's background job ignores Ctrl-C, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    """A cache of the tests' own, holding a tiny encoder where offline users keep theirs."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("CANDLE_CACHE", str(folder))
        torch.manual_seed(0)
        path = pretrained.offline_path(TINY_ENCODER)
        path.parent.mkdir()
        save_file(pretrained.build_untrained(TINY_ENCODER).state_dict(), path)
        yield folder


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads(self.out, parse_constant=refuse)


@pytest.fixture
def candle(capsys):
    """Run a command line in this process, and check its exit code."""

    def call(line, *more, code=0):
        capsys.readouterr()
        ran = Ran(run([*line.split(), *map(str, more)]), *capsys.readouterr())
        assert ran.code == code, ran.err
        return ran

    return call


@pytest.fixture
def offline(monkeypatch):
    """No download works, and none has been made."""

    def refuse(*_, **__):
        raise OSError("no network")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    monkeypatch.setattr("huggingface_hub.try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr("torch.hub.download_url_to_file", refuse)
    monkeypatch.delenv("CANDLE_METRIC_WEIGHTS", raising=False)


@pytest.fixture
def weights(tmp_path):
    """`tiny.safetensors`: a CANDLE with random weights, which changes pictures a little."""
    config = tiny_config()
    model = stir(config.build(config.load_encoder()), 0.01)
    path = tmp_path / "tiny.safetensors"
    Checkpoint(config, model.state_dict(), TrainingRecord(extra_data=False)).write(path)
    return path


@pytest.fixture
def data(tmp_path):
    """`data/` with four scenes of two pairs, and the recipe `tiny.toml`."""
    (tmp_path / "tiny.toml").write_text(TINY_RECIPE)
    return write_pairs(tmp_path / "data", scenes=4, each=2)


@pytest.fixture(scope="session")
def demo(tmp_path_factory):
    """What `candle demo` leaves. Copy it before writing to it."""
    own = tmp_path_factory.getbasetemp()
    # It takes minutes to make, so pytest-xdist's workers share one.
    shared = own.parent if os.environ.get("PYTEST_XDIST_WORKER") else own
    folder, done = shared / "manual/demo", shared / "demo-is-made"
    with FileLock(shared / "demo.lock"):
        if not done.exists():
            assert run(["demo", "-o", str(folder)]) == 0
            done.touch()
    return folder


def _folder_from(variable):
    if not os.environ.get(variable):
        pytest.skip(f"{variable} is not set")
    return Path(os.environ[variable])


@pytest.fixture(scope="session")
def reference():
    """Third parties' test data, which we may not redistribute. See docs/development.md."""
    return _folder_from("CANDLE_REFERENCE_DATA")


@pytest.fixture(scope="session")
def metric_weights():
    return _folder_from("CANDLE_METRIC_WEIGHTS")
