"""`candle info` on folders of runs and on data sets, and run folders in place of checkpoints."""

import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

from tests.runs import TRAIN, column, stop_after
from tests.support import write_pairs


@pytest.fixture
def runs(candle, data, monkeypatch):
    """`runs/done` is finished, and `runs/more/stopped` was interrupted."""
    candle(f"{TRAIN} -o runs/done --set stages.*.steps=1")
    with monkeypatch.context() as patch:
        stop_after(patch, 2)
        options = "--set stages.*.steps=2 --set ema=0.5 --set validate_every=1"
        candle(f"{TRAIN} -o runs/more/stopped {options}", code=1)


@pytest.mark.usefixtures("runs")
def test_runs_are_listed_with_their_state_score_and_differing_settings(candle):
    shutil.copytree("runs/done", "runs/cut")
    Path("runs/cut/best.safetensors").write_bytes(b"cut off")
    cut, done, stopped = candle("info runs --json").json["runs"]
    assert [run["state"] for run in (cut, done, stopped)] == ["damaged", "finished", "unfinished"]
    assert done["steps"] == 2
    best = max(map(float, column("runs/done", "psnr")))
    assert done["best"]["value"] == pytest.approx(best, abs=1e-3)
    assert stopped["settings"]["ema"] == 0.5
    assert "seed" not in stopped["settings"]
    assert "runs/more/stopped" in candle("info runs").out

    events = EventAccumulator("runs/more/stopped/tensorboard").Reload()
    (content,) = events.PluginTagToContent("hparams").values()
    logged = parse_session_start_info_plugin_data(content).hparams
    assert (logged["ema"].number_value, logged["stages.second.crop"].number_value) == (0.5, 32)


@pytest.mark.usefixtures("runs")
def test_a_run_folder_stands_for_its_best_weights_once_it_is_finished(candle):
    for name, weights in (("a", "runs/done"), ("b", "runs/done/best.safetensors")):
        candle(f"infer data/input -o {name} --weights {weights}")
    assert Path("a/0_0.png").read_bytes() == Path("b/0_0.png").read_bytes()
    for line in (
        "info RUN",
        "infer data/input -o c --weights RUN",
        "ensemble RUN a --inputs data/input -o d",
        "average RUN runs/done/last.safetensors -o e.safetensors",
        "evaluate RUN --data data --metrics psnr",
        "figure RUN --data data -o f.png",
        f"{TRAIN} -o g --init RUN --set stages.*.steps=1",
    ):
        if not line.startswith("info"):
            refused = candle(line.replace("RUN", "runs/more/stopped"), code=1)
            assert "is unfinished" in refused.err, line
        candle(line.replace("RUN", "runs/done"))


def test_a_data_set_is_described_by_split(candle):
    write_pairs("set/train", scenes=3, each=2)
    write_pairs("set/test", scenes=2, first=2, size=(48, 32))
    found = candle("info set --json").json
    train, test = found["splits"]["train"], found["splits"]["test"]
    assert (train["pairs"], train["scenes"], train["sizes"]) == (6, 3, {"48×32": 6})
    assert (test["pairs"], found["test_overlap"]) == (2, 1)
    assert "ground truth of 1 test pair" in candle("info set").out
