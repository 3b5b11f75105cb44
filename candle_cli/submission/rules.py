"""What the leaderboard needs of a zip's images and `readme.txt`. `package` and `check` use it."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np

from candle_cli.errors import CandleError, counted, name_some
from candle_cli.imaging.arrays import Image
from candle_cli.imaging.headers import Header
from candle_cli.imaging.sizes import Size, format_size
from candle_cli.results import ResultSet

_MODES = dict.fromkeys(("1", "L", "LA", "I", "I;16"), "grey") | {"P": "palette"}
CODALAB_BYTES = 300 * 10**6
CODABENCH_BYTES = 10**9
README = "readme.txt"
MAX_README_BYTES = 100_000


def format_differences(header: Header, image: Image) -> list[str]:
    """The ways in which a file is not a plain 8-bit RGB PNG."""
    found = {
        header.format: header.format != "PNG",
        "16-bit": image.dtype != np.uint8,
        _MODES.get(header.mode, header.mode): header.mode not in ("RGB", "RGBA"),
        "alpha": header.has_alpha,
        "EXIF-rotated": header.orientation in range(2, 9),
    }
    return [name for name, holds in found.items() if holds]


def expected_sizes(inputs: ResultSet) -> dict[str, Size]:
    """The name in the zip, and the size, that each input's result must have."""
    sizes: dict[str, Size] = {}
    for image in inputs.images:
        name = f"{image.name.stem}.png"
        if name in sizes:
            raise CandleError(
                f"two images in {inputs.location} are named {image.name.stem}, and a zip has no "
                "folders"
            )
        sizes[name] = image.header().size
    return sizes


def name_problems(names: Collection[str], expected: Mapping[str, Size]) -> list[str]:
    problems = []
    if len(names) != len(expected):
        problems.append(
            f"there are {counted(len(names), 'image')} for {counted(len(expected), 'input')}"
        )
    present = set(names)
    if missing := [name for name in expected if name not in present]:
        problems.append(f"missing: {name_some(missing, 20)}")
    if extra := [name for name in names if name not in expected]:
        problems.append(
            f"no input has these names, so the scorer would pair wrongly: {name_some(extra, 20)}"
        )
    return problems


def size_problems(name: str, size: Size, expected: Mapping[str, Size]) -> list[str]:
    if size == expected.get(name, size):
        return []
    return [f"{name} is {format_size(size)}, but its input is {format_size(expected[name])}"]


def size_warnings(byte_count: int) -> list[str]:
    if byte_count <= CODALAB_BYTES:
        return []
    return [
        f"the zip is {byte_count / 10**6:.0f} MB; CodaLab's default limit is "
        f"{CODALAB_BYTES // 10**6} MB, and zips over about {CODABENCH_BYTES // 10**9} GB have "
        "hung or scored zero on Codabench"
    ]


@dataclass(frozen=True)
class Readme:
    """The four lines of `readme.txt`. The scorer reads the value after each colon, by position."""

    runtime: float
    on_cpu: bool
    extra_data: bool
    description: str

    def text(self) -> str:
        runtime = np.format_float_positional(self.runtime, 4, fractional=False, trim="0")
        return (
            f"runtime per image [s] : {runtime}\n"
            f"CPU[1] / GPU[0] : {self.on_cpu:d}\n"
            f"Extra Data [1] / No Extra Data [0] : {self.extra_data:d}\n"
            f"Other description : {' '.join(self.description.splitlines()).strip()}\n"
        )


def readme_problems(data: bytes) -> list[str]:
    try:
        lines = [line for line in data.decode("utf-8-sig").splitlines() if line.strip()]
    except UnicodeDecodeError:
        return [f"{README} is not UTF-8 text"]
    fields = [line.split(":", 1) for line in lines if ":" in line]
    if len(fields) != 4:
        return [
            f"{README} has {len(fields)} lines with a colon; the scorer reads four, by position: "
            "runtime, CPU, extra data, description"
        ]
    (_, runtime), cpu, extra_data, _ = fields
    problems = []
    if not _is_runtime(runtime):
        problems.append(f"the runtime {runtime.strip()!r} is not a plain number such as 0.43")
    for (label, value), word, meaning in ((cpu, "pu", "CPU"), (extra_data, "data", "extra data")):
        if value.strip() not in ("0", "1"):
            problems.append(f"the {meaning} value {value.strip()!r} is not 0 or 1")
        elif word not in label.lower():
            problems.append(f"{label.strip()!r} stands where the scorer reads {meaning}")
    if ":" not in lines[-1]:
        problems.append("the description runs over several lines, and the scorer reads one")
    return [f"{README}: {problem}" for problem in problems]


def _is_runtime(text: str) -> bool:
    try:
        return 0 <= float(text) < math.inf
    except ValueError:
        return False
