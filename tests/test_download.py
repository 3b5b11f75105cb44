"""`candle download`, against a hub on the loopback address."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save

from candle_cli.encoders import pretrained
from candle_cli.encoders.depth import DepthEstimator
from tests.random_networks import write_depth_model
from tests.support import photo

CLIP_FILE = "timm/vit_base_patch16_clip_224.openai", "open_clip_model.safetensors"
DINO_FILE = pretrained.DINOV2_SMALL, "model.safetensors"
CLIP_WEIGHTS = save({"clip": torch.ones(1)})
METRICS = ["alexnet", "inception"]


@pytest.fixture(autouse=True)
def _empty_cache(hub, monkeypatch):
    def download(url, path, *_, **__):
        torch.save({url: torch.ones(1)}, path)

    monkeypatch.setenv("CANDLE_CACHE", "cache")
    monkeypatch.delenv("CANDLE_METRIC_WEIGHTS", raising=False)
    monkeypatch.setattr("torch.hub.download_url_to_file", download)
    hub.files |= {CLIP_FILE: CLIP_WEIGHTS, DINO_FILE: save({"dino": torch.ones(1)})}


def test_the_default_models_needs_are_downloaded_once(candle, hub):
    result = candle("download --json").json
    assert list(result["ready"]) == [pretrained.DINOV2_SMALL, pretrained.CLIP, *METRICS]
    assert Path(result["ready"][pretrained.CLIP]).read_bytes() == CLIP_WEIGHTS
    assert b"alexnet-owt" in Path("cache/metrics/alexnet.pth").read_bytes()
    hub.requests.clear()
    assert candle("download smoke candle-small --json").json == result
    assert hub.requests == []


@pytest.mark.parametrize("content", [b"", b"<html>Log in</html>", CLIP_WEIGHTS[:-1]])
def test_a_file_that_holds_no_weights_is_not_ready(candle, hub, content):
    hub.files[CLIP_FILE] = content
    Path("cache/metrics").mkdir(parents=True)
    Path("cache/metrics/alexnet.pth").write_bytes(content)
    failed = candle("download --json", code=1).json["failed"]
    assert list(failed) == [pretrained.CLIP, "alexnet"]


def test_it_gets_what_it_can_and_names_the_rest(candle):
    ran = candle("download color densesr smoke --json", code=1)
    assert set(ran.json["ready"]) == {pretrained.DINOV2_SMALL, pretrained.CLIP, *METRICS}
    for name in (pretrained.DINOV3_LARGE, "depth-anything/Depth-Anything-V2-Large-hf"):
        assert "404" in ran.json["failed"][name]
        assert name in ran.err.splitlines()[-1]
    assert str(pretrained.offline_path(pretrained.DINOV3_LARGE)) in ran.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [("smoke colour", "colour is not a file, or one of"), ("--set seed=1", "changes recipes")],
)
def test_a_mistake_is_refused_before_any_download(candle, hub, arguments, message):
    assert message in candle(f"download {arguments}", code=1).err
    assert hub.requests == []


def test_a_downloaded_depth_model_runs_without_the_network(candle, hub):
    pytest.importorskip("transformers")
    write_depth_model("depth")
    hub.files |= {("lab/depth", path.name): path.read_bytes() for path in Path("depth").iterdir()}
    changes = f"--set model.depth.model=lab/depth --set model.encoder.name={DINO_FILE[0]}"
    candle(f"download densesr {changes} --set model.encoder.layers=last")
    hub.requests.clear()
    assert DepthEstimator("lab/depth")(photo()).shape == (32, 48)
    assert hub.requests == []
