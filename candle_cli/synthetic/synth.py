"""`candle synth`: coloured-light pairs from white-lit material."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from candle_cli.data.manifest import SYNTHETIC_MARKER, SYNTHETIC_SHEET, Marker, SourceScene
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, size_of
from candle_cli.imaging.color import to_linear, to_srgb
from candle_cli.imaging.files import check_same_size
from candle_cli.imaging.reading import read_header, read_image
from candle_cli.imaging.writing import write_image
from candle_cli.runtime.parallel import core_count, map_ahead
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.hashing import joined_hashes, sampled_hash
from candle_cli.synthetic.captures import Capture, Material, find_captures
from candle_cli.synthetic.folders import begin_synthesis, synthetic_folder, write_sheet
from candle_cli.synthetic.lamps import LightMix
from candle_cli.synthetic.painting import paint
from candle_cli.synthetic.scenes import photograph, scene_from
from candle_cli.synthetic.shading import Shading

_MAX_SHOTS = 3
_MAX_PIXELS_IN_FLIGHT = 30_000_000

LIGHTS = {
    "coloured": LightMix(even=0, white=0, pale=0, coloured=0.95, pure=0.05, soft=0, night=0, led=1),
    "white": LightMix(even=0, white=0.6, sunlit=0.4, pale=0, coloured=0, pure=0, soft=0, night=0),
    "mixed": LightMix(),
}


@dataclass(frozen=True)
class Synthesised:
    count: int
    material: dict[str, int]
    """How many photos, pairs and sets of shots there were."""
    failed: list[str]


def light_capture(capture: Capture, mix: LightMix, rng: np.random.Generator) -> tuple[Image, Image]:
    """Make one 8-bit input and its ground truth. Only a render's ground truth is repainted."""
    if capture.shading:
        shading = Shading.read(capture.shading)
        scene = paint(shading, shading.prints, size_of(shading.label), rng)
        return photograph(scene, mix.draw(rng), rng), convert(to_srgb(scene.gt), np.uint8)
    if capture.gt:
        gt = read_image(capture.gt)
        light = to_linear(gt)
    else:
        light = to_linear(read_image(capture.shots[0]))
        for shot in capture.shots[1:]:
            light += to_linear(read_image(shot))
        light /= len(capture.shots)
        gt = convert(to_srgb(light), np.uint8)
    chosen = rng.permutation(len(capture.shots))[:_MAX_SHOTS]
    shots = [to_linear(read_image(capture.shots[index])) for index in chosen]
    return photograph(scene_from(light, shots, rng), mix.draw(rng), rng), gt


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
    """Write `count` pairs. Pair n depends only on the seed and n, so a second run can resume."""
    captures = find_captures(source, material, progress)
    check_same_size([capture.files for capture in captures if capture.shots], progress)

    # Each name starts with the scene's number, so that later splits keep a scene together.
    scenes = dict.fromkeys(capture.scene for capture in captures)
    numbers = {scene: f"{number:04d}" for number, scene in enumerate(scenes)}
    order = np.random.default_rng(seed).permutation(len(captures))
    chosen = [captures[order[number % len(captures)]] for number in range(count or len(captures))]
    names = [f"{numbers[capture.scene]}_{number:05d}.png" for number, capture in enumerate(chosen)]

    used = chosen[: len(captures)]
    hashes = map_ahead(lambda capture: joined_hashes(*capture.sources), used)
    sources = dict(zip(used, progress.track("reading", hashes, len(used)), strict=True))
    planned: dict[str, str | None] = {SYNTHETIC_MARKER: None, SYNTHETIC_SHEET: None}
    for name, capture in zip(names, chosen, strict=True):
        planned |= dict.fromkeys(_pair_paths(name), sources[capture])
    origins = {}
    for capture in used:
        with suppress(CandleError):  # An unreadable file is reported with its pair.
            gt = capture.origin or sampled_hash(capture.files[0])
            origins[numbers[capture.scene]] = SourceScene(scene=capture.scene, truth=gt)
    settings = {"seed": seed, "material": material, "light": light}
    marker = Marker(command="synth", settings=settings, origins=origins)

    with synthetic_folder(output, [source], marker, progress) as folder:
        missing = begin_synthesis(folder, marker, planned)
        with folder.writing(SYNTHETIC_MARKER) as path:
            marker.write(path)

        def write(number: int) -> CandleError | None:
            capture, sides = chosen[number], _pair_paths(names[number])
            if missing.isdisjoint(sides):
                return None
            try:
                pair = light_capture(capture, LIGHTS[light], np.random.default_rng([seed, number]))
            except CandleError as error:
                return error
            for name, image in zip(sides, pair, strict=True):
                with folder.writing(name) as path:
                    write_image(path, image)
            return None

        outcomes = map_ahead(write, range(len(names)), _workers(captures))
        errors = dict(zip(names, progress.track("lighting", outcomes, len(names)), strict=True))
        written = [_pair_paths(name) for name, error in errors.items() if not error]
        write_sheet(folder, written)
        folder.finish(failed=[side for name in names if errors[name] for side in _pair_paths(name)])
    problems = dict.fromkeys(str(error) for error in errors.values() if error)
    kinds = Counter(capture.kind for capture in captures)
    return Synthesised(len(written), dict(kinds), list(problems))


def _pair_paths(name: str) -> tuple[str, str]:
    return f"input/{name}", f"gt/{name}"


def _workers(captures: list[Capture]) -> int:
    """Fewer threads for larger images, since each holds several float copies."""
    try:
        width, height = read_header(captures[0].files[0]).size
    except CandleError:
        return 1
    return max(1, min(core_count(), _MAX_PIXELS_IN_FLIGHT // (width * height)))
