"""Running a release's script on one image, and comparing what it makes with the result."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

import numpy as np

from candle_cli.data.results import match_versions, select_role
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import to_float
from candle_cli.imaging.files import ImageFile, list_images
from candle_cli.imaging.io import read_image
from candle_cli.metrics.fidelity import psnr
from candle_cli.release.script import SCRIPT
from candle_cli.release.steps import Step, inferences
from candle_cli.runtime.devices import available_devices
from candle_cli.storage.hashing import joined_hashes
from candle_cli.storage.records import ImageRecord, RunRecord

EXACT_PSNR = 55
"""For fp32 on the same kind of device, where only the order of sums may differ."""
ROUNDED_PSNR = 40


@dataclass(frozen=True)
class Sample:
    name: str
    input: Path
    result: Path


@dataclass(frozen=True)
class Checked:
    image: str
    device: str
    psnr: float
    largest_difference: float
    """In steps of 1/255."""

    def describe(self) -> str:
        how = f"to {self.psnr:.1f} dB" if self.largest_difference else "exactly"
        return f"remade {self.image} {how}, on {self.device}"


def choose_sample(results: Path, record: RunRecord, inputs: Path | None) -> Sample:
    """The first image that took the usual way through the network."""
    images = record.images
    name = min(images, key=lambda each: (images[each].mode == "flat", bool(images[each].notes)))
    if inputs:
        result = ImageFile(Path(name), results / name, (results / name).read_bytes)
        found = match_versions(
            [result], select_role("input", list_images(inputs)), inputs, partial=True
        )
        return Sample(name, found[0].path, results / name)
    image, seen = images[name], set()
    while image.input not in seen and (earlier := _made_by(Path(image.input), name)):
        seen.add(image.input)
        image = earlier
    if not image.input or joined_hashes(Path(image.input)) != image.source:
        raise CandleError(
            f"the input of {results / name} is not where it was; name the inputs with --inputs"
        )
    return Sample(name, Path(image.input), results / name)


def _made_by(path: Path, name: str) -> ImageRecord | None:
    """An input's own record, if it is the result of an earlier step."""
    folders = path.parents[name.count("/") :]
    record = RunRecord.read_in(folders[0]) if path.is_absolute() and folders else None
    return record.images.get(path.relative_to(folders[0]).as_posix()) if record else None


def check_release(release: Path, last: Step, sample: Sample, device: str | None) -> Checked:
    """By default it runs on the kind of device that made the results, if there is one here."""
    if device is None:
        is_here = last.record.device in {name.partition(":")[0] for name in available_devices()}
        device = str(last.record.device) if is_here else available_devices()[0]
    with TemporaryDirectory() as scratch:
        inputs, output = Path(scratch, "inputs"), Path(scratch, "out")
        copy = inputs / PurePosixPath(sample.name).with_suffix(sample.input.suffix)
        copy.parent.mkdir(parents=True)
        shutil.copyfile(sample.input, copy)
        # With an empty cache, the script cannot lean on files that only this machine has.
        settings = {"PYTHON": sys.executable, "DEVICE": device, "CANDLE_CACHE": f"{scratch}/cache"}
        ran = subprocess.run(
            ["sh", (release / SCRIPT).absolute(), inputs, output],
            cwd=scratch,
            env=os.environ | settings,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if ran.returncode:
            problem = " ".join(ran.stderr.splitlines()[-2:]).removeprefix("error: ")
            has_code = any(step.model.code for step in inferences(last))
            remedy = "\nAdd any other file that your code needs with --include" if has_code else ""
            raise CandleError(f"{release / SCRIPT} failed: {problem}{remedy}")
        remade, result = read_image(output / sample.name), read_image(sample.result)

    closeness = psnr(remade, result) if remade.shape == result.shape else 0.0
    is_exact = all(
        (run.settings.get("precision"), run.device, run.compiled)
        == ("fp32", device.partition(":")[0], False)
        for run in (step.record for step in inferences(last))
    )
    if closeness < (limit := EXACT_PSNR if is_exact else ROUNDED_PSNR):
        raise CandleError(
            f"{release / SCRIPT} does not remake {sample.result}: they agree to "
            f"{closeness:.1f} dB, and {limit} is due. If code or inputs have changed since, make "
            "the results again"
        )
    largest = 255 * float(np.abs(to_float(remade) - to_float(result)).max())
    return Checked(sample.name, device, closeness, round(largest, 2))
