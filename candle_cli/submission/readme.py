"""The four lines of `readme.txt`. The scorer reads them by position, after each colon."""

import math
from dataclasses import dataclass

import numpy as np

README = "readme.txt"
MAX_README_BYTES = 100_000


@dataclass(frozen=True)
class Readme:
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
    problems = []
    if not _is_runtime(fields[0][1]):
        problems.append(
            f"{README}: the runtime {fields[0][1].strip()!r} is not a plain number such as 0.43"
        )
    for (label, value), word, meaning in zip(
        fields[1:3], ("pu", "data"), ("CPU", "extra data"), strict=True
    ):
        if value.strip() not in ("0", "1"):
            problems.append(f"{README}: the {meaning} value {value.strip()!r} is not 0 or 1")
        elif word not in label.lower():
            problems.append(f"{README}: {label.strip()!r} stands where the scorer reads {meaning}")
    if ":" not in lines[-1]:
        problems.append(
            f"{README}: the description runs over several lines, and the scorer reads one"
        )
    return problems


def _is_runtime(text: str) -> bool:
    try:
        return 0 <= float(text) < math.inf
    except ValueError:
        return False
