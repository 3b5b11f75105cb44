"""`reproduce.sh`: writing it, and checking on one image that it reproduces the results."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from candle_cli.data.matching import match_versions
from candle_cli.doubts import refuse
from candle_cli.errors import CandleError, name_some
from candle_cli.imaging.arrays import to_float
from candle_cli.imaging.files import ImageFile
from candle_cli.imaging.reading import read_image
from candle_cli.inference.settings import FileSettings, InferenceSettings, as_flags
from candle_cli.metrics.fidelity import psnr
from candle_cli.release.contents import LAUNCHER
from candle_cli.release.steps import EnsembleStep, InferStep, Step, in_order, infer_steps
from candle_cli.results import ResultSet
from candle_cli.runtime.devices import available_devices
from candle_cli.runtime.settings import Settings
from candle_cli.storage.hashing import joined_hashes
from candle_cli.storage.records import RUN_RECORD, ImageRecord, RunRecord

SCRIPT = "reproduce.sh"
EXACT_PSNR = 55
"""The PSNR to reach in fp32 on the same kind of device, where only the order of sums differs."""
ROUNDED_PSNR = 40
"""The PSNR to reach in all other cases."""
_SYSTEM_FOLDERS = ("/etc", "/usr/lib", "/usr/share")

_HEAD = f"""\
#!/bin/sh
# Reproduces the results. Install first: python3 -m pip install -r requirements.txt
# PYTHON chooses the interpreter, and DEVICE the device (auto, cpu, cuda, cuda:N or mps).
set -eu
if [ $# -ne 2 ]; then
    echo "usage: $0 INPUTS OUT" >&2
    exit 2
fi

absolute() {{ case $1 in /* | ?:[/\\\\]*) printf '%s' "$1" ;; *) printf '%s' "$PWD/$1" ;; esac; }}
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


def script_text(last: Step, paths: Mapping[str, Mapping[str, PurePosixPath]]) -> str:
    steps = list(in_order(last))
    parts = [_HEAD + (_WORK_FOLDER if len(steps) > 1 else "")]
    for step in steps:
        output = '"$out"' if step is last else _results_of(step)
        own = dict(paths[step.name])
        folder = own.pop("code", PurePosixPath())
        if isinstance(step, EnsembleStep):
            lines = [f"candle ensemble {' '.join(map(_results_of, step.members))} -o {output}"]
            # Before a record held the depth, every blend had 8 bits.
            files = _stored(FileSettings, {"bit_depth": 8} | step.record.settings)
            lines += [shlex.join(as_flags(files))] if files else []
            lines += ['--inputs "$inputs"'] if step.record.settings.get("format_of_inputs") else []
        else:
            inputs = _results_of(step.source) if step.source else '"$inputs"'
            lines = [f'candle infer {inputs} -o {output} --device "${{DEVICE:-auto}}"']
            lines.append(shlex.join(as_flags(_settings(step, own))))
        lines += (f"--{key.replace('_', '-')} {_in_release(path)}" for key, path in own.items())
        parts.append(f"cd {_in_release(folder)}\n" + " \\\n    ".join(lines) + "\n")
    return "\n".join(parts)


def _settings(step: InferStep, paths: Mapping[str, PurePosixPath]) -> dict[str, Any]:
    """A step's flags, apart from those whose values are in `paths`."""
    settings: dict[str, Any] = {"allow": list(step.record.with_overridden().allowed)}
    for kind in (InferenceSettings, FileSettings):
        settings |= _stored(kind, step.record.settings)
    if "depth_model" not in paths:
        settings["depth_model"] = step.model.depth_model
    # The script runs the step in the folder of its code.
    folders, parts = step.model.code_folders, step.model.own_parts.items()
    files = (f"./{folders[key]}{p.main_file}" if p.main_file else p.code[0] for key, p in parts)
    settings["code"] = list(dict.fromkeys(files))
    return settings


def _stored(kind: type[Settings], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """The recorded settings of one class that are not its defaults."""
    own = {key: value for key, value in recorded.items() if key in kind.model_fields}
    return kind.parse(own, RUN_RECORD).model_dump(exclude_defaults=True)


def _results_of(step: Step) -> str:
    return f'"$work"/{step.name}'


def _in_release(path: PurePosixPath) -> str:
    return f'"$here"/{shlex.quote(str(path))}' if path.parts else '"$here"'


@dataclass(frozen=True)
class Reproduction:
    """How closely the script reproduced the check image."""

    image: str
    device: str
    psnr: float
    largest_difference: float
    """In steps of 1/255."""
    outside_files: Sequence[str] = ()
    """The files outside the release that the user's code needs."""

    def summary(self) -> str:
        how = f"to {self.psnr:.1f} dB" if self.largest_difference else "exactly"
        return f"reproduced {self.image} {how}, on {self.device}"


def choose_check_image(results: ResultSet, inputs: Path | None) -> tuple[ImageFile, Path]:
    """Choose the first image that went through the network normally, and find its input."""
    result = min(
        results.images,
        key=lambda each: ((made := results.record_of(each)).mode == "flat", bool(made.notes)),
    )
    name = result.name.as_posix()
    if inputs:
        given = ResultSet.open(inputs, role="input").images
        found = match_versions([result], given, inputs, partial=True)
        results.check_inputs([result], found)
        return result, found[0].path
    image, seen = results.record_of(result), set()
    while image.input not in seen and (earlier := _made_by(Path(image.input), name)):
        seen.add(image.input)
        image = earlier
    if not image.input or joined_hashes(Path(image.input)) != image.source:
        raise CandleError(
            f"the input of {result.path} has moved or changed; name the inputs with --inputs"
        )
    return result, Path(image.input)


def _made_by(path: Path, name: str) -> ImageRecord | None:
    """An input's own record, if it is the result of an earlier step."""
    folders = path.parents[name.count("/") :]
    record = RunRecord.read_in(folders[0]) if path.is_absolute() and folders else None
    return record.images.get(path.relative_to(folders[0]).as_posix()) if record else None


def find_shell() -> str:
    """The `sh` that runs the script. Git for Windows has one, but not on the PATH."""
    git = shutil.which("git")
    beside_git = [str(Path(git).parents[1] / "bin")] if git else []
    if shell := shutil.which("sh", path=os.pathsep.join([*os.get_exec_path(), *beside_git])):
        return shell
    raise CandleError(
        f"release checks its {SCRIPT} by running it, and found no sh. On Windows, install Git for "
        "Windows, or run this command in WSL"
    )


def check_release(
    release: Path, last: Step, image: ImageFile, source: Path, device: str
) -> Reproduction:
    """Run the script on `source`, and raise an error unless it reproduces `image`.

    With `auto`, it runs on the kind of device that made the results, if this machine has one.
    """
    if device == "auto":
        is_here = last.record.device in {name.partition(":")[0] for name in available_devices()}
        device = str(last.record.device) if is_here else available_devices()[0]
    with TemporaryDirectory() as scratch:
        inputs, output = Path(scratch, "inputs"), Path(scratch, "out")
        copy = inputs / image.name.with_suffix(source.suffix)
        copy.parent.mkdir(parents=True)
        shutil.copyfile(source, copy)
        # With an empty cache, the script cannot depend on files that only this machine has.
        settings = {"PYTHON": sys.executable, "DEVICE": device, "CANDLE_CACHE": f"{scratch}/cache"}
        arguments = (path.absolute().as_posix() for path in (release / SCRIPT, inputs, output))
        ran = subprocess.run(
            [find_shell(), *arguments],
            cwd=scratch,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if ran.returncode:
            _, _, message = ran.stderr.rpartition("error: ")
            lines = (line for line in message.splitlines() if "CANDLE_DEBUG" not in line)
            problem = " ".join(list(lines)[-2:]).replace(f"{release.resolve()}{os.sep}", "")
            has_code = any(step.model.own_parts for step in infer_steps(last))
            remedy = "\nAdd any other file that your code needs with --include" if has_code else ""
            raise CandleError(f"the release's {SCRIPT} failed: {problem}{remedy}")
        reproduced, result = read_image(output / image.name), image.read()
        made = RunRecord.read(output / RUN_RECORD).images[image.name.as_posix()]
        homes = [Path(home).resolve() for home in (release, scratch, *_SYSTEM_FOLDERS)]
        read = sorted(Path(name).resolve() for name in made.data_files)
        outside = [str(path) for path in read if not any(map(path.is_relative_to, homes))]
    if outside:
        refuse(
            "outside-files",
            f"your code uses {name_some(outside)}, outside the release, so its {SCRIPT} would fail "
            "on another machine. Read such a file by a path relative to __file__, run infer "
            "again, and add the file with --include",
        )

    agreement = psnr(reproduced, result) if reproduced.shape == result.shape else 0.0
    is_exact = all(
        (run.settings.get("precision"), run.device, run.compiled)
        == ("fp32", device.partition(":")[0], False)
        for run in (step.record for step in infer_steps(last))
    )
    if agreement < (limit := EXACT_PSNR if is_exact else ROUNDED_PSNR):
        raise CandleError(
            f"the release's {SCRIPT} does not reproduce {image.path}: PSNR is "
            f"{agreement:.1f} dB, expected at least {limit}. If the code or the inputs have "
            "changed, make the results again"
        )
    largest = 255 * float(np.abs(to_float(reproduced) - to_float(result)).max())
    return Reproduction(image.name.as_posix(), device, agreement, round(largest, 2), outside)
