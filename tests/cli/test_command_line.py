import json
import os
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

import candle_cli
from candle_cli.cli import console
from candle_cli.runtime import user_code
from tests.support import COMMAND, tinted, write_photos

LIGHT_COMMANDS = """
import sys
from candle_cli.cli.app import run
for line in sys.argv[1:]:
    assert run(line.split()) == 0, line
    assert "torch" not in sys.modules, line
"""


def test_light_commands_do_not_import_torch():
    write_photos("gt", ["a.png", "b.png"])
    write_photos("pred", ["a.png", "b.png"], change=tinted)
    lines = [
        "--help",
        "--version",
        "infer --help",
        "ensemble pred gt -o blend --fit gt",
        "score pred gt --metrics psnr,ssim --report report.html",
        "package-submission pred -o a.zip --runtime 1 --cpu --extra-data",
        "check-submission a.zip",
    ]
    done = subprocess.run([sys.executable, "-c", LIGHT_COMMANDS, *lines], capture_output=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train d -o r --recipe color --set stages.*.bacth=2", "bacth (did you mean batch?)"),
        ("train d -o r --recipe mine.toml", "unknown key stages.0.epoch (did you mean epochs?)"),
        ("finetune d --targets t -o r --set optimizer={clipp=1}", "did you mean clip?"),
    ],
)
def test_a_mistyped_recipe_key_gets_a_suggestion(candle, line, message):
    Path("mine.toml").write_text('extends = "color"\n[[stages]]\nepoch = 3\nlr = 1e-4')
    assert message in candle(line, code=1).err


def test_a_mistyped_option_is_reported_before_torch_is_loaded():
    program = LIGHT_COMMANDS.replace("== 0", "> 0")
    command = [sys.executable, "-c", program, "infer d -o r --tat d4"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "No such option" in done.stderr


def test_the_public_api():
    names = [
        "CandleError",
        "PairedDataset",
        "__version__",
        "load",
        "module",
        "nn",
        "score",
        "train",
    ]
    assert candle_cli.__all__ == names
    assert all(hasattr(candle_cli, name) for name in candle_cli.__all__)


@pytest.mark.parametrize(
    "line",
    [
        "infer absent -o out",
        "ensemble absent -o out",
        "score absent absent",
        "package-submission absent",
        "check-submission absent",
        "prepare absent -o out",
        "synth absent -o out",
        "train absent -o out --recipe smoke",
        "finetune absent --targets absent -o out",
        "analyze absent absent -o out",
        "info absent",
    ],
)
def test_a_missing_path_gets_one_line_and_no_output(candle, line):
    ran = candle(line, code=1)
    assert ran.out == ""
    assert ran.err.startswith("error: ")
    assert "absent" in ran.err
    assert len(ran.err.splitlines()) == 1


def test_info_tells_which_weights_are_present(candle):
    found = candle("info --json").json
    assert "cpu" in found["devices"]
    assert Path(found["weights"]["candle-small"]).is_file()
    assert "extra data: yes" in candle("info candle-small").out


def test_a_log_gets_plain_lines_with_the_time_left(candle, monkeypatch):
    monkeypatch.setattr(console, "PLAIN_LINE_SECONDS", 0)
    write_photos("gt", ["a.png", "b.png"])
    assert "scoring: 1/2, 0:00:0" in candle("score gt gt --metrics psnr").err


def test_a_terminal_gets_a_bar_and_stdout_stays_json():
    pty = pytest.importorskip("pty")
    write_photos("gt", ["a.png", "b.png"])
    screen, terminal = pty.openpty()
    command = [*COMMAND, "score", "gt", "gt", "--metrics", "ssim", "--json"]
    out = subprocess.check_output(command, stderr=terminal, env=os.environ | {"TERM": "xterm"})
    assert json.loads(out)["count"] == 2
    assert "━" in os.read(screen, 100_000).decode(errors="replace")
    os.close(screen)
    os.close(terminal)


def _raise(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (lambda: np.ones(2**58, np.uint8), "out of memory"),
        (lambda: torch.ones(2**56), "out of memory"),
        (lambda: cv2.resize(np.ones((2, 2, 4)), (2**26, 2**26)), "out of memory"),
        (lambda: os.fsdecode(b"caf\xe9.png").encode(), "rename it"),
        (lambda: _raise(RuntimeError("Error while serializing: No space left on device")), "full"),
        (lambda: _raise(torch.OutOfMemoryError("CUDA out of memory. Tried {1}")), "GPU is out"),
        (lambda: _raise(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")), "GPU is out"),
        (lambda: _raise(RuntimeError("GET was unable to find an engine to execute")), "GPU is out"),
        (lambda: _raise(RuntimeError("Unable to find a valid cuDNN algorithm")), "GPU is out"),
        (lambda: _raise(RuntimeError("DefaultCPUAllocator: not enough memory")), "close other"),
        (lambda: open("absent.txt"), "error: absent.txt: No such file"),  # noqa: SIM115
    ],
)
def test_what_the_machine_lacks_gets_one_line(candle, monkeypatch, fail, cause):
    monkeypatch.setattr("candle_cli.submission.check.check_zip", lambda *_: fail())
    (line,) = candle("check-submission a.zip", code=1).err.splitlines()
    assert cause in line


@pytest.mark.parametrize("error", [KeyError("key"), RuntimeError("CUDA error: illegal access")])
def test_an_unknown_error_keeps_its_traceback(candle, monkeypatch, error):
    monkeypatch.setattr("candle_cli.submission.check.check_zip", lambda *_: _raise(error))
    with pytest.raises(type(error)):
        candle("check-submission a.zip")


@pytest.fixture
def user_function():
    """Write a user's project whose helper fails on line 4, inside NumPy."""
    Path("my_net.py").write_text("from my_helper import fail\n\ndef forward(*_):\n    fail()\n")
    Path("my_helper.py").write_text("import numpy\n\ndef fail():\n    numpy.stack([])\n")
    return user_code.import_object


@pytest.mark.parametrize("reference", ["my_net.py:forward", "my_net:forward"])
def test_an_error_in_user_code_names_its_line(candle, monkeypatch, user_function, reference):
    monkeypatch.setattr("candle_cli.submission.check.check_zip", user_function(reference))
    message, hint = candle("check-submission a.zip", code=1).err.splitlines()
    assert message.startswith("error: ValueError: need at least one array")
    assert message.endswith("my_helper.py, line 4)")
    assert "CANDLE_DEBUG=1" in hint


def test_out_of_memory_in_user_code_stays_out_of_memory():
    with pytest.raises(torch.OutOfMemoryError), user_code.user_code_errors("the loss failed"):
        raise torch.OutOfMemoryError("CUDA out of memory")


@pytest.mark.parametrize(("value", "is_shown"), [("1", True), ("0", False)])
def test_the_debug_switch_shows_an_error_with_its_cause(
    candle, monkeypatch, user_function, value, is_shown
):
    forward = user_code.user_code_errors("the metric failed")(user_function("my_net.py:forward"))
    monkeypatch.setattr("candle_cli.submission.check.check_zip", forward)
    monkeypatch.setenv("CANDLE_DEBUG", value)
    err = candle("check-submission a.zip", code=1).err
    assert "error: the metric failed: ValueError" in err
    for part in ("in forward", "numpy.stack([])", "direct cause", "CandleError"):
        assert (part in err) == is_shown
