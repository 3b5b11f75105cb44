"""What the benchmarks share: their arguments, whole commands under a stopwatch, and printing."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

# A child's peak memory starts at its parent's, so a small launcher does the measuring.
_LAUNCHER = """
import json, resource, subprocess, sys, time
started = time.perf_counter()
out = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, text=True, check=True).stdout
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
print(json.dumps([time.perf_counter() - started, peak, out]))
"""


class Cost(NamedTuple):
    seconds: float
    gigabytes: float
    out: str

    def document(self):
        return {"seconds": self.seconds, "gigabytes": self.gigabytes}


def parser(description, *paths):
    """`paths` names the script's positional arguments."""
    made = argparse.ArgumentParser(description=description)
    for name in paths:
        made.add_argument(name, type=lambda text: Path(text).resolve())
    made.add_argument("--json", action="store_true")
    return made


def run_python(*arguments):
    command = [sys.executable, "-c", _LAUNCHER, sys.executable, *map(str, arguments)]
    seconds, peak, out = json.loads(subprocess.check_output(command))
    return Cost(seconds, peak * (1 if sys.platform == "darwin" else 1024) / 1e9, out)


def run_candle(line, *more):
    return run_python("-m", "candle_cli", *line.split(), *more)


def _seconds(function):
    started = time.perf_counter()
    function()
    return time.perf_counter() - started


def best_time(function, repeats=3):
    return min(_seconds(function) for _ in range(repeats))


def median_time(function, repeats):
    return median(_seconds(function) for _ in range(repeats))


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield


def repeat_file(source, folder, count):
    """A folder that holds one file under `count` names."""
    Path(folder).mkdir(parents=True)
    for number in range(count):
        os.symlink(Path(source).resolve(), Path(folder, f"{number:05d}{Path(source).suffix}"))
    return folder


def report(figures, as_json, indent=""):
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    for name, value in figures.items():
        if isinstance(value, dict):
            print(f"{indent}{name}")
            report(value, False, indent + "  ")
        else:
            print(f"{indent}{name}: {value:{'.4g' if isinstance(value, float) else ''}}")
