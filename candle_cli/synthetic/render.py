"""`candle render`: table-tops under one white lamp at a time, which can be tinted without end."""

from pathlib import Path
from typing import Any

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.colour import to_linear, to_srgb
from candle_cli.imaging.images import Image, convert, find_images, read_image, resize, write_image
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.synthetic import camera, staging, tabletop
from candle_cli.synthetic.mark import Mark, claim_folder
from candle_cli.synthetic.pairs import write_sheet

LAMPS = 5
_TEXTURE_SIDE = 192
_BOUNCED = 0.08


def _mitsuba() -> Any:
    try:
        import mitsuba
    except ImportError as error:
        raise CandleError('rendering needs Mitsuba: pip install ".[render]"') from error
    mitsuba.set_variant("scalar_rgb")
    return mitsuba


def render_tabletops(
    textures: Path,
    output: Path,
    *,
    count: int,
    seed: int = 0,
    side: int = 256,
    samples: int = 4,
    progress: Progress = SILENT,
) -> None:
    """Writes `input/SCENE_LAMP.png` and `gt/SCENE.png`, in 16 bits."""
    mi, photos = _mitsuba(), find_images(textures)
    settings = {"textures": len(photos), "seed": seed, "side": side, "samples": samples}
    claim_folder(output, textures, Mark(command="render", settings=settings))
    shown = []
    for scene in progress.track("rendering", range(count), count):
        truth = output / "gt" / f"{scene:05d}.png"
        shots = [output / "input" / f"{scene:05d}_{lamp}.png" for lamp in range(LAMPS)]
        shown.append((shots[scene % LAMPS], truth))
        if not truth.is_file():  # The truth is written last.
            images = _render_scene(mi, photos, side, samples, np.random.default_rng([seed, scene]))
            for path, light in zip((*shots, truth), images, strict=True):
                write_image(path, convert(to_srgb(light), np.uint16))
    write_sheet(output, shown)


def _render_scene(
    mi: Any, photos: list[Path], side: int, samples: int, rng: np.random.Generator
) -> list[Image]:
    """A shot for each lamp, then the truth."""

    def view(smallest: float, largest: float) -> Image:
        photo = staging.neutralise(to_linear(read_image(photos[rng.integers(len(photos))])))
        height, width = photo.shape[:2]
        span = max(1, int(min(height, width) * min(1, 1.8 * rng.uniform(smallest, largest))))
        top, left = rng.integers(height - span + 1), rng.integers(width - span + 1)
        return resize(photo[top : top + span, left : left + span], (_TEXTURE_SIDE, _TEXTURE_SIDE))

    things = tabletop.furnish(mi, lambda: staging.material(view, rng), rng)
    sensor = tabletop.draw_camera(mi, side, rng)

    def shoot(lamp: dict[str, Any], spp: int, depth: int) -> Image:
        integrator = {"type": "path", "max_depth": depth, "hide_emitters": True}
        scene = mi.load_dict(
            {"type": "scene", "integrator": integrator, "lamp": lamp, **things}, optimize=False
        )
        return np.array(mi.render(scene, sensor=sensor, spp=spp, seed=int(rng.integers(2**31))))

    azimuths = np.linspace(-100, 100, LAMPS) + rng.uniform(-15, 15, LAMPS)
    shots = [shoot(tabletop.draw_lamp(azimuth, rng), samples, 2) for azimuth in azimuths]
    sky = shoot({"type": "constant"}, 4 * samples, 3)
    # Tracing a small lamp's bounces leaves speckles. A little sky light stands in for them.
    shots = [shot + sky * (_BOUNCED * shot.mean() / sky.mean()) for shot in shots]
    even = np.mean(shots, 0)
    truth = camera.expose(sky / sky.mean() + even / even.mean())
    return [*(camera.expose(shot, 0.6) for shot in shots), truth]
