import errno
import multiprocessing
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from candle_cli.checkpoints.checkpoint import Checkpoint
from candle_cli.runtime.signals import stop_on_signal
from candle_cli.training import recipe_io
from candle_cli.training.trainer import Trainer
from tests.runs import REFINE, TRAIN, column, last, stop_after
from tests.support import ROOT, TINY_RECIPE, start, wait_for, write_pairs

pytestmark = pytest.mark.usefixtures("data")
ALIGNED = "--set data.context=whole --set model.network.aligned=true"


@pytest.mark.parametrize(
    ("steps", "extras"),
    [
        (1, ""),
        (3, ALIGNED),
        (3, f"{ALIGNED} --set data.crops_per_image=2 --set data.jitter=0.5 --set stages.*.batch=7"),
        (3, f"{ALIGNED} --set data.token_cache=1 --set model.working_size=native"),
        (3, "--set data.token_mixing=1"),
        (3, f"{ALIGNED} --set data.crops_per_image=2 --set precision=bf16"),
        (3, f"--set ema=0.9 --set optimiser.method=muon {REFINE}"),
        (2, "--set model.network={kind='densesr',width=4,window=4,geometry='none',drop_path=0.5}"),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(candle, monkeypatch, steps, extras):
    candle(f"{TRAIN} -o whole {extras}")
    with monkeypatch.context() as patch:
        stop_after(patch, steps)
        assert f"after step {steps}" in candle(f"{TRAIN} -o broken {extras}", code=1).err
    candle(f"{TRAIN} -o broken {extras} --resume")
    assert column("broken", "rate") == column("whole", "rate")
    torch.testing.assert_close(last("broken").weights, last("whole").weights, atol=0, rtol=0)


def test_resuming_with_another_recipe_is_refused(candle):
    candle(f"{TRAIN} -o run")
    assert "stages.1.rate" in candle(f"{TRAIN} -o run --resume --set stages.1.rate=1", code=1).err


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_a_run_that_resumes(candle, ending):
    command = f"{TRAIN} -o run --set stages.1.steps=25 --set stages.1.crop=16 --workers 1"
    process = start(command)
    wait_for(Path("run/state.pt").exists, process)
    process.send_signal(ending)
    # A loader worker that outlived the trainer would hold the pipes open.
    assert "Traceback" not in process.communicate(timeout=600)[1]
    assert 2 <= last("run").training.steps < 27
    assert candle(f"{command} --resume --json").json["steps"] == 27


def test_a_full_disk_keeps_the_last_checkpoint_whole(candle, monkeypatch):
    write = Path.write_bytes

    def fill(path, data):
        if not Path("run/state.pt").exists():
            return write(path, data)
        write(path, data[:50])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill)
        assert "No space left" in candle(f"{TRAIN} -o run", code=1).err
    assert last("run").training.steps == 2
    assert candle(f"{TRAIN} -o run --resume --json").json["finished"]


def test_a_run_resumes_on_its_stored_recipe_after_the_built_in_one_has_changed(candle, monkeypatch):
    Path("built-in").mkdir()
    monkeypatch.setattr(recipe_io, "_BUILT_IN_FOLDER", Path("built-in"))
    Path("built-in/tiny.toml").write_text(TINY_RECIPE)
    Path("mine.toml").write_text('extends = "tiny"\nseed = 3')
    commands = {
        "named": "--recipe tiny --set stages.first.lr=1e-3",
        "extended": "--recipe mine.toml",
    }
    for run, flags in commands.items():
        with monkeypatch.context() as patch:
            stop_after(patch, 1)
            candle(f"train data -o {run} {flags}", code=1)
    shutil.copytree("named", "bare")
    changed = TINY_RECIPE.replace("first", "opening").replace("steps = 4", "steps = 9")
    Path("built-in/tiny.toml").write_text(changed)
    for run, flags in (commands | {"bare": ""}).items():
        assert candle(f"train data -o {run} {flags} --resume --json").json["steps"] == 6
    Path("mine.toml").write_text('extends = "tiny"\nseed = 4')
    assert "seed" in candle("train data -o extended --recipe mine.toml --resume", code=1).err


def test_resuming_takes_moved_data_and_refuses_other_data(candle, monkeypatch):
    with monkeypatch.context() as patch:
        stop_after(patch, 1)
        candle(f"{TRAIN} -o run", code=1)
    shutil.move("data", "moved")
    write_pairs("data", scenes=4, each=2, first=10)
    assert "the data" in candle(f"{TRAIN} -o run --resume", code=1).err
    candle("train moved -o run --resume")


def test_a_billion_steps_start_at_once(candle, monkeypatch):
    stop_after(monkeypatch, 1)
    assert "after step 1" in candle(f"{TRAIN} -o run --set stages.0.steps=1000000000", code=1).err


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_schedulers_signal_to_the_trainer_and_its_workers_saves_the_step(
    candle, monkeypatch, name
):
    train_step, number = Trainer.train_step, getattr(signal, name)

    def signal_all(*arguments):
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, number)
        signal.raise_signal(number)
        return train_step(*arguments)

    monkeypatch.setattr(Trainer, "train_step", signal_all)
    line = f"{TRAIN} -o run --workers 1 --set stages.first.steps=9 --json"
    assert not candle(line, code=1).json["finished"]
    assert last("run").training.steps == 2


SIGNALLING_LOSS = """
import itertools, os, signal
calls = itertools.count()
def term(restored, gt):
    if next(calls) == 3:
        os.killpg(0, signal.SIGUSR1)
    return restored.mean()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_a_signal_to_every_process_spares_the_helpers_of_forkserver():
    Path("loss.py").write_text(SIGNALLING_LOSS)
    script = "import multiprocessing; multiprocessing.set_start_method('forkserver')\n"
    script += "from candle_cli.cli.app import main; main()"
    line = f"{TRAIN} -o run --workers 1 --set stages.first.steps=9 --set loss.loss.py:term=1"
    ran = subprocess.run(
        [sys.executable, "-c", script, *line.split()],
        capture_output=True,
        text=True,
        start_new_session=True,
    )
    assert "Stopped and saved" in ran.stdout + ran.stderr
    assert not re.search("Traceback|resource_tracker", ran.stderr)


def test_the_first_ctrl_c_asks_to_stop_and_the_second_interrupts():
    with stop_on_signal() as stop:
        signal.raise_signal(signal.SIGINT)
        assert stop.is_set()
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_stored_state_resumes_without_its_recipe(candle, version):
    shutil.copytree(ROOT / "tests/fixtures/v1/prepared", "prepared")
    shutil.copytree(ROOT / "tests/fixtures" / version / "run", "run")
    assert "after step 3" in candle("train prepared -o run --resume").err
    expected = Checkpoint.read(ROOT / "tests/fixtures/v1/end.safetensors")
    torch.testing.assert_close(last("run").weights, expected.weights, atol=1e-4, rtol=0)
