"""`candle synth`: coloured-light pairs from white-lit material."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from candle_cli.data.checking import check_same_size
from candle_cli.data.manifest import SYNTHETIC_SHEET
from candle_cli.errors import CandleError
from candle_cli.imaging.colour import to_linear, to_srgb
from candle_cli.imaging.images import Image, convert, read_header, read_image, shrink, write_image
from candle_cli.imaging.sheets import contact_sheet
from candle_cli.runtime.files import WriteError, file_stamp
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.synthetic.captures import Capture, Material, find_captures
from candle_cli.synthetic.lamps import LightMix
from candle_cli.synthetic.mark import Mark, claim_folder
from candle_cli.synthetic.scenes import photograph, scene_from

LIGHTS = {
    "coloured": LightMix(even=0, white=0, pale=0.1, coloured=0.8, pure=0.1, soft=0, night=0),
    "white": LightMix(even=0, white=1, pale=0, coloured=0, pure=0, soft=0, night=0),
    "mixed": LightMix(),
}
_MAX_SHOTS = 3
_SHEET_PAIRS = 12
_PIXELS_IN_HAND = 30_000_000


@dataclass(frozen=True)
class Synthesised:
    count: int
    material: dict[str, int]
    """How many photos, pairs and sets of shots there were."""
    failed: list[str]


def light_capture(capture: Capture, mix: LightMix, rng: np.random.Generator) -> tuple[Image, Image]:
    """An 8-bit input and its truth. A truth on disk is passed on untouched."""
    if capture.truth:
        truth = read_image(capture.truth)
        light = to_linear(truth)
    else:
        light = to_linear(read_image(capture.shots[0]))
        for shot in capture.shots[1:]:
            light += to_linear(read_image(shot))
        light /= len(capture.shots)
        truth = convert(to_srgb(light), np.uint8)
    chosen = rng.permutation(len(capture.shots))[:_MAX_SHOTS]
    shots = [to_linear(read_image(capture.shots[index])) for index in chosen]
    return photograph(scene_from(light, shots, rng), mix, rng), truth


def synthesise(
    source: Path,
    output: Path,
    *,
    count: int | None = None,
    seed: int = 0,
    material: Material = "auto",
    light: str = "coloured",
    progress: Progress = SILENT,
) -> Synthesised:
    """Pair n depends on the seed and on n alone, so a second run keeps what the first wrote."""
    captures = find_captures(source, material)
    check_same_size([capture.files for capture in captures if capture.shots], progress)
    stamps = hashlib.sha256(
        repr([file_stamp(file) for capture in captures for file in capture.files]).encode()
    )
    settings = {"source": stamps.hexdigest(), "seed": seed, "material": material, "light": light}
    claim_folder(output, source, Mark(command="synth", settings=settings))

    # The scene's number leads each name, so that later splits keep a scene together.
    scenes = {
        scene: number
        for number, scene in enumerate(dict.fromkeys(capture.scene for capture in captures))
    }
    order = np.random.default_rng(seed).permutation(len(captures))

    def write(number: int) -> str | CandleError:
        capture = captures[order[number % len(captures)]]
        name = f"{scenes[capture.scene]:04d}_{number:05d}.png"
        if not all((output / side / name).is_file() for side in ("input", "gt")):
            try:
                pair = light_capture(capture, LIGHTS[light], np.random.default_rng([seed, number]))
                for side, image in zip(("input", "gt"), pair, strict=True):
                    write_image(output / side / name, image, read_header(capture.files[0]).profile)
            except WriteError:
                raise
            except CandleError as error:
                return error
        return name

    count = count or len(captures)
    outcomes = list(
        progress.track("lighting", map_ahead(write, range(count), _workers(captures)), count)
    )
    names = [outcome for outcome in outcomes if isinstance(outcome, str)]
    write_sheet(output, [(output / "input" / name, output / "gt" / name) for name in names])
    failed = dict.fromkeys(str(outcome) for outcome in outcomes if not isinstance(outcome, str))
    return Synthesised(
        len(names), dict(Counter(capture.kind for capture in captures)), list(failed)
    )


def _workers(captures: list[Capture]) -> int:
    """Fewer threads for larger images, since each holds several float copies."""
    try:
        width, height = read_header(captures[0].files[0]).size
    except CandleError:
        return 1
    return max(1, min(core_count(), _PIXELS_IN_HAND // (width * height)))


def write_sheet(output: Path, pairs: list[tuple[Path, Path]]) -> None:
    pictures = [shrink(read_image(path), 256) for pair in pairs[:_SHEET_PAIRS] for path in pair]
    if pictures:
        rows = [pictures[start : start + 6] for start in range(0, len(pictures), 6)]
        write_image(
            output / SYNTHETIC_SHEET, contact_sheet(rows, (("input", "truth") * 3)[: len(rows[0])])
        )
