"""`candle render`: render random table-tops, and write them as source material or as pairs."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from candle_cli.data.manifest import SYNTHETIC_MARKER, SYNTHETIC_SHEET, Marker
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, resize, size_of
from candle_cli.imaging.color import to_srgb
from candle_cli.imaging.reading import IMAGE_SUFFIXES, find_images, read_image
from candle_cli.imaging.writing import write_image
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.storage.files import find_files
from candle_cli.storage.hashing import joined_hashes, text_hash
from candle_cli.synthetic import camera, shading
from candle_cli.synthetic.folders import begin_synthesis, synthetic_folder, write_sheet
from candle_cli.synthetic.painting import PaintedScene, paint
from candle_cli.synthetic.patterns import draw_print
from candle_cli.synthetic.render.cutouts import read_cutout
from candle_cli.synthetic.render.meshes import (
    MESH_SUFFIXES,
    WITHOUT_LLVM,
    Mesh,
    is_vectorised,
    read_mesh,
    texture_of,
)
from candle_cli.synthetic.render.tabletop import LAMPS, arrange
from candle_cli.synthetic.render.tracing import trace
from candle_cli.synthetic.scenes import photograph
from candle_cli.synthetic.shading import Shading
from candle_cli.synthetic.synth import LIGHTS

TRACKS = {"color": LIGHTS["coloured"], "white": LIGHTS["white"]}
LIGHTINGS = 4
"""The number of pairs per scene, in each track of a miniature data set."""
_SPLITS = ("train", "val", "test", *["train"] * 7)
"""Scenes cycle through these splits, so a larger count moves no scene to another split."""


class Renderer:
    """Renders random scenes. `source` holds meshes or photos, and the other folders hold images."""

    def __init__(
        self,
        source: Path,
        textures: Path | None = None,
        backdrops: Path | None = None,
        cutouts: Path | None = None,
    ) -> None:
        self.meshes = find_files(source, MESH_SUFFIXES)
        self.photos, self.backdrops, self.cutouts = (
            find_images(folder) if folder else [] for folder in (textures, backdrops, cutouts)
        )
        if not self.meshes:
            if not (photos := find_files(source, IMAGE_SUFFIXES)):
                raise CandleError(f"no meshes (PLY, OBJ) and no photos in {source}")
            self.photos += photos
        self.folders = [source, *filter(None, [textures, backdrops, cutouts])]
        self._read_mesh = lru_cache(256)(read_mesh)

    def sources_hash(self) -> str:
        """A hash of every file that a scene may be made from."""
        meshes = [*self.meshes, *map(texture_of, self.meshes)]
        kinds = (meshes, self.photos, self.backdrops, self.cutouts)
        return text_hash(str([joined_hashes(*files) for files in kinds]))

    def render(self, side: int, samples: int, rng: Generator) -> Shading:
        def scan() -> Mesh:
            return self._read_mesh(self.meshes[rng.integers(len(self.meshes))])

        def cutout() -> Mesh:
            return read_cutout(self.cutouts[rng.integers(len(self.cutouts))], rng.uniform(0.4, 1))

        print_side = min(512, side * 4 // 5)
        prints = [
            _draw_texture(self.backdrops or self.photos, print_side, 0.8, rng),
            *(_draw_texture(self.photos, print_side, 0.25, rng) for _ in range(2)),
            draw_print(print_side, rng),
        ]
        table = arrange(scan if self.meshes else None, cutout if self.cutouts else None, rng)
        return trace(table, np.stack(prints), side, samples, rng)


def _draw_texture(images: Sequence[Path], side: int, smallest: float, rng: Generator) -> Image:
    """A square from one of the images. It spans at least the fraction `smallest` of that image."""
    if not images:
        return draw_print(side, rng)
    image = read_image(images[int(rng.integers(len(images)))])
    span = max(1, int(min(size_of(image)) * rng.uniform(smallest, 1)))
    top, left = (rng.integers(length - span + 1) for length in image.shape[:2])
    return convert(resize(image[top : top + span, left : left + span], (side, side)), np.uint8)


class _ShotsLayout:
    """The files of a scene: its shading, a ground truth, and one shot under each white lamp."""

    marker_folders = ("",)
    """The folders that a user may open as a data set. Each gets a marker file."""

    def names(self, number: int) -> list[str]:
        shots = (f"input/{number:05d}_{lamp}.png" for lamp in range(LAMPS))
        return [f"{shading.FOLDER}/{number:05d}.npz", f"gt/{number:05d}.png", *shots]

    def shown(self, number: int) -> tuple[str, str]:
        """The names of one input and its ground truth, for the contact sheet."""
        _, gt, *shots = self.names(number)
        return shots[number % LAMPS], gt

    def contents(self, scene: PaintedScene, rng: Generator) -> Iterator[Image | Shading]:
        """The files' contents, in the order of `names`."""
        yield scene.shading
        yield convert(to_srgb(scene.gt), np.uint16)
        for lamp in range(LAMPS):
            shot = scene.under_lamps([lamp], np.ones((1, 3), np.float32), 0, rng)
            yield convert(to_srgb(camera.expose(shot, 0.6)), np.uint16)


class _MiniatureLayout:
    """Finished pairs for both tracks, with the same scenes and splits."""

    marker_folders = (
        "",
        *(f"{track}/{split}" for track in TRACKS for split in ("", "train/", "val/", "test/")),
    )

    def names(self, number: int) -> list[str]:
        return [
            f"{track}/{_SPLITS[number % len(_SPLITS)]}/{side}/{number:05d}_{lighting}.png"
            for track in TRACKS
            for lighting in range(LIGHTINGS)
            for side in ("input", "gt")
        ]

    def shown(self, number: int) -> tuple[str, str]:
        image, gt, *_ = self.names(number)[number % len(TRACKS) * 2 * LIGHTINGS :]
        return image, gt

    def contents(self, scene: PaintedScene, rng: Generator) -> Iterator[Image | Shading]:
        gt = convert(to_srgb(scene.gt), np.uint8)
        for mix in TRACKS.values():
            for _ in range(LIGHTINGS):
                yield photograph(scene, mix.draw(rng), rng)
                yield gt


def render_tabletops(
    source: Path,
    output: Path,
    *,
    count: int,
    textures: Path | None = None,
    backdrops: Path | None = None,
    cutouts: Path | None = None,
    miniature: bool = False,
    seed: int = 0,
    side: int = 256,
    samples: int = 4,
    progress: Progress = SILENT,
) -> None:
    """Write `count` scenes. Scene n depends only on the seed and n, so a second run can resume."""
    if miniature and count < 3:
        raise CandleError("a miniature needs a count of at least 3: a scene for each split")
    renderer = Renderer(source, textures, backdrops, cutouts)
    if not is_vectorised():
        progress.notice(WITHOUT_LLVM)
    layout = _MiniatureLayout() if miniature else _ShotsLayout()
    settings = {"seed": seed, "side": side, "samples": samples, "miniature": miniature}
    marker = Marker(command="render", settings=settings)
    markers = [place + SYNTHETIC_MARKER for place in layout.marker_folders]
    scenes = (name for number in range(count) for name in layout.names(number))
    planned: dict[str, str | None] = dict.fromkeys(scenes, renderer.sources_hash())
    planned |= dict.fromkeys([*markers, SYNTHETIC_SHEET])

    with synthetic_folder(output, renderer.folders, marker, progress) as folder:
        missing = begin_synthesis(folder, marker, planned)
        for name in markers:
            with folder.writing(name) as path:
                marker.write(path)
        for number in progress.track("rendering", range(count), count):
            if missing.isdisjoint(names := layout.names(number)):
                continue
            rng = np.random.default_rng([seed, number])
            traced = renderer.render(side, samples, rng)
            scene = paint(traced, traced.prints, size_of(traced.label), rng)
            for name, content in zip(names, layout.contents(scene, rng), strict=True):
                with folder.writing(name) as path:
                    if isinstance(content, Shading):
                        content.write(path)
                    else:
                        write_image(path, content)
        write_sheet(folder, [layout.shown(number) for number in range(count)])
        folder.finish()
