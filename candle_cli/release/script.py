"""`reproduce.sh`: one command for each step."""

import shlex
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from candle_cli.inference.settings import InferenceSettings, as_flags
from candle_cli.release.contents import LAUNCHER
from candle_cli.release.steps import Blending, Inference, Step, in_order
from candle_cli.runtime.user_code import is_file_source

SCRIPT = "reproduce.sh"

_HEAD = f"""\
#!/bin/sh
# Remakes the results. Install first: python3 -m pip install -r requirements.txt
# PYTHON chooses the interpreter, and DEVICE the device (auto, cpu, cuda, cuda:N or mps).
set -eu
if [ $# -ne 2 ]; then
    echo "usage: $0 INPUTS OUT" >&2
    exit 2
fi

absolute() {{ case $1 in /*) printf '%s' "$1" ;; *) printf '%s' "$PWD/$1" ;; esac; }}
here=$(dirname "$(absolute "$0")")
inputs=$(absolute "$1")
out=$(absolute "$2")
python=${{PYTHON:-python3}}
case $python in */*) python=$(absolute "$python") ;; esac
candle() {{ "$python" -B "$here/{LAUNCHER}" "$@"; }}
"""
_WORK_FOLDER = """
mkdir -p "$out"
work=$(mktemp -d "$out/.steps.XXXXXX")
trap 'rm -rf "$work"' EXIT
trap 'exit 130' INT TERM
"""


def write_script(last: Step, paths: Mapping[str, Mapping[str, PurePosixPath]]) -> str:
    steps = list(in_order(last))
    parts = [_HEAD + (_WORK_FOLDER if len(steps) > 1 else "")]
    for step in steps:
        output = '"$out"' if step is last else _results_of(step)
        own = dict(paths[step.name])
        folder = own.pop("code", PurePosixPath())
        if isinstance(step, Blending):
            lines = [f"candle ensemble {' '.join(map(_results_of, step.members))} -o {output}"]
        else:
            inputs = _results_of(step.source) if step.source else '"$inputs"'
            lines = [f'candle infer {inputs} -o {output} --device "${{DEVICE:-auto}}"']
            lines.append(shlex.join(as_flags(_settings(step, own))))
        lines += (f"--{key.replace('_', '-')} {_in_release(path)}" for key, path in own.items())
        parts.append(f"cd {_in_release(folder)}\n" + " \\\n    ".join(lines) + "\n")
    return "\n".join(parts)


def _settings(step: Inference, paths: Mapping[str, PurePosixPath]) -> dict[str, Any]:
    """The flags that name nothing in the release by its full path."""
    keys = (*InferenceSettings.model_fields, "format", "bit_depth")
    settings = {key: step.record.settings.get(key) for key in keys}
    if "depth_model" not in paths:
        settings["depth_model"] = step.model.depth_model
    if code := step.model.code:
        settings["code"] = f"./{Path(code).name}" if is_file_source(code) else code
    return settings


def _results_of(step: Step) -> str:
    return f'"$work"/{step.name}'


def _in_release(path: PurePosixPath) -> str:
    return f'"$here"/{shlex.quote(str(path))}' if path.parts else '"$here"'
