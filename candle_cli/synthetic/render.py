"""`candle render`: cluttered table-tops, stored so that they can be painted and lit without end."""

from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from candle_cli.errors import CandleError
from candle_cli.imaging.colour import to_linear, to_srgb
from candle_cli.imaging.images import (
    IMAGE_SUFFIXES,
    Image,
    convert,
    find_images,
    read_image,
    resize,
    write_image,
)
from candle_cli.runtime.files import find_files
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.synthetic import camera, rays, shading, staging
from candle_cli.synthetic.mark import Mark, claim_folder
from candle_cli.synthetic.meshes import MESH_SUFFIXES, read_mesh
from candle_cli.synthetic.painting import draw_print, paint
from candle_cli.synthetic.pairs import write_sheet
from candle_cli.synthetic.shading import Shading
from candle_cli.synthetic.tabletop import LAMPS, arrange
from candle_cli.synthetic.tracing import trace

_PHOTO_PRINTS = 3


class Renderer:
    """`source` holds meshes, or else photos. `textures` holds photos to paint with."""

    def __init__(self, source: Path, textures: Path | None = None) -> None:
        self.meshes = find_files(source, MESH_SUFFIXES)
        self.photos = find_images(textures) if textures else []
        if not self.meshes:
            if not (photos := find_files(source, IMAGE_SUFFIXES)):
                raise CandleError(f"no meshes (PLY, OBJ) and no photos in {source}")
            self.photos += photos
        self._read_mesh = lru_cache(128)(read_mesh)

    def render(self, side: int, samples: int, rng: Generator) -> Shading:
        def scan():
            return self._read_mesh(self.meshes[rng.integers(len(self.meshes))])

        print_side = min(512, side * 4 // 5)
        prints = [self._print(print_side, rng) for _ in range(_PHOTO_PRINTS)]
        prints.append(draw_print(print_side, rng))
        table = arrange(scan if self.meshes else None, rng)
        return trace(table, np.stack(prints), side, samples, rng)

    def _print(self, side: int, rng: Generator) -> Image:
        if not self.photos:
            return draw_print(side, rng)
        photo = read_image(self.photos[rng.integers(len(self.photos))])
        height, width = photo.shape[:2]
        span = max(1, int(min(height, width) * rng.uniform(0.25, 1)))
        top, left = rng.integers(height - span + 1), rng.integers(width - span + 1)
        light = staging.neutralise(to_linear(photo))[top : top + span, left : left + span]
        return convert(to_srgb(resize(light, (side, side))), np.uint8)


def render_tabletops(
    source: Path,
    output: Path,
    *,
    count: int,
    textures: Path | None = None,
    seed: int = 0,
    side: int = 256,
    samples: int = 4,
    progress: Progress = SILENT,
) -> None:
    """Writes `shading/SCENE.npz`, and one painting: `input/SCENE_LAMP.png` and `gt/SCENE.png`."""
    renderer = Renderer(source, textures)
    if not rays.is_vectorised():
        progress.notice(rays.WITHOUT_LLVM)
    settings = {"textures": len(renderer.photos), "seed": seed, "side": side, "samples": samples}
    claim_folder(output, source, Mark(command="render", settings=settings))
    shown = []
    for number in progress.track("rendering", range(count), count):
        truth = output / "gt" / f"{number:05d}.png"
        shots = [output / "input" / f"{number:05d}_{lamp}.png" for lamp in range(LAMPS)]
        shown.append((shots[number % LAMPS], truth))
        if not truth.is_file():  # The truth is written last.
            rng = np.random.default_rng([seed, number])
            scene = renderer.render(side, samples, rng)
            scene.write(output / shading.FOLDER / f"{number:05d}.npz")
            for path, light in zip((*shots, truth), _pictures(scene, rng), strict=True):
                write_image(path, convert(to_srgb(light), np.uint16))
    write_sheet(output, shown)


def _pictures(scene: Shading, rng: Generator) -> list[Image]:
    """A shot under each white lamp, then the truth."""
    painted = paint(scene, scene.prints, scene.label.shape, rng)
    white = np.ones((1, 3), np.float32)
    shots = [painted.under_lamps([lamp], white, 0, rng) for lamp in range(LAMPS)]
    return [*(camera.expose(shot, 0.6) for shot in shots), painted.truth]
