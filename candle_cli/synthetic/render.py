"""`candle render`: table-tops to paint and light without end, or a miniature of each track."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.random import Generator

from candle_cli.data.manifest import SYNTHETIC_MARK, SYNTHETIC_SHEET
from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, size_of
from candle_cli.imaging.color import to_srgb
from candle_cli.imaging.io import write_image
from candle_cli.runtime.progress import SILENT, Progress
from candle_cli.synthetic import camera, rays, shading
from candle_cli.synthetic.mark import Mark, synthetic_folder
from candle_cli.synthetic.painting import PaintedScene, paint
from candle_cli.synthetic.pairs import LIGHTS
from candle_cli.synthetic.renderer import Renderer
from candle_cli.synthetic.scenes import photograph
from candle_cli.synthetic.shading import Shading
from candle_cli.synthetic.sheet import write_sheet
from candle_cli.synthetic.tabletop import LAMPS

TRACKS = {"color": LIGHTS["coloured"], "white": LIGHTS["white"]}
LIGHTINGS = 4
"""Pairs of each scene, in each track of a miniature."""
_SPLITS = ("train", "val", "test", *["train"] * 7)
"""Scenes take these in turn, so a larger count moves no scene to another split."""


class _Layout(Protocol):
    """What is written of each scene."""

    marked: tuple[str, ...]
    """The folders that a user may name as a data set, each of which gets a mark."""

    def names(self, number: int) -> list[str]: ...

    def shown(self, number: int) -> tuple[str, str]:
        """An input and its truth, for the contact sheet."""

    def contents(self, scene: PaintedScene, rng: Generator) -> Iterator[Image | Shading]:
        """In the order of `names`."""


@dataclass
class _Shots:
    """The shading, and one painting of it: the truth, and a shot under each white lamp."""

    marked: tuple[str, ...] = ("",)

    def names(self, number: int) -> list[str]:
        shots = (f"input/{number:05d}_{lamp}.png" for lamp in range(LAMPS))
        return [f"{shading.FOLDER}/{number:05d}.npz", f"gt/{number:05d}.png", *shots]

    def shown(self, number: int) -> tuple[str, str]:
        _, gt, *shots = self.names(number)
        return shots[number % LAMPS], gt

    def contents(self, scene: PaintedScene, rng: Generator) -> Iterator[Image | Shading]:
        yield scene.shading
        yield convert(to_srgb(scene.gt), np.uint16)
        for lamp in range(LAMPS):
            shot = scene.under_lamps([lamp], np.ones((1, 3), np.float32), 0, rng)
            yield convert(to_srgb(camera.expose(shot, 0.6)), np.uint16)


@dataclass
class _Miniature:
    """Finished pairs of both tracks, which share their scenes and their splits."""

    marked: tuple[str, ...] = (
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
                yield photograph(scene, mix, rng)
                yield gt


def render_tabletops(
    source: Path,
    output: Path,
    *,
    count: int,
    textures: Path | None = None,
    miniature: bool = False,
    seed: int = 0,
    side: int = 256,
    samples: int = 4,
    progress: Progress = SILENT,
) -> None:
    """Scene n depends on the seed and on n alone, so a second run keeps what the first wrote."""
    if miniature and count < 3:
        raise CandleError("a miniature needs a count of at least 3: a scene for each split")
    renderer = Renderer(source, textures)
    if not rays.is_vectorised():
        progress.notice(rays.WITHOUT_LLVM)
    layout: _Layout = _Miniature() if miniature else _Shots()
    settings = {"seed": seed, "side": side, "samples": samples, "miniature": miniature}
    mark = Mark(command="render", settings=settings)
    marks = [place + SYNTHETIC_MARK for place in layout.marked]
    scenes = (name for number in range(count) for name in layout.names(number))
    planned: dict[str, str | None] = dict.fromkeys(scenes, renderer.fingerprint())

    with synthetic_folder(output, renderer.folders, mark, progress) as folder:
        missing = set(folder.begin(settings, planned | dict.fromkeys([*marks, SYNTHETIC_SHEET])))
        for name in marks:
            with folder.writing(name) as path:
                mark.write(path)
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
