"""Training samples that are made on the fly, by putting white-lit scenes under synthetic lamps."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, convert, resize, shrink, size_of, to_float
from candle_cli.imaging.color import mean_saturation, to_linear, to_srgb
from candle_cli.imaging.reading import read_image
from candle_cli.imaging.sizes import Size
from candle_cli.synthetic import camera, shadows, staging
from candle_cli.synthetic.captures import Capture
from candle_cli.synthetic.lamps import Lighting, LightMix
from candle_cli.synthetic.painting import PaintedScene, paint
from candle_cli.synthetic.relief import log_uniform
from candle_cli.synthetic.scenes import Scene, ShadowedScene, photograph, scene_from
from candle_cli.synthetic.shading import Shading
from candle_cli.training.augmentation import Change
from candle_cli.training.sources import Sample, random_square

_CACHE_BYTES = 1_200_000_000
_VALIDATION_SEED = 20260
_GLINT_PROBABILITY = 0.08
_MAX_GAIN = 3.0
_DIMMEST_WHITE = 0.7

Loaded = TypeVar("Loaded")


class RelitSource:
    """Each sample is a random view of a capture under random lamps, shrunk to the crop size.

    `real_pairs` are the captures, of any data set, whose shadows other scenes may borrow.
    """

    def __init__(
        self,
        captures: Sequence[Capture],
        size: Size,
        mix: LightMix,
        length: int = 0,
        colourful: float = 0.0,
        real_pairs: Sequence[Capture] = (),
    ) -> None:
        self.captures, self.size, self.mix, self.colourful = captures, size, mix, colourful
        self.length, self.real_pairs = length or len(captures), real_pairs
        # A folder is sampled by the square root of its size, so that large ones do not dominate.
        folders = [capture.files[0].parent for capture in captures]
        counts = Counter(folders)
        self._odds = np.cumsum([counts[folder] ** -0.5 for folder in folders])
        self._loaded: OrderedDict[Path, Any] = OrderedDict()
        self._loaded_bytes = 0

    def __len__(self) -> int:
        return self.length

    def whole(self, index: int) -> Sample:
        return self.crop(index, min(self.size), np.random.default_rng([_VALIDATION_SEED, index]))

    def crops(
        self, index: int, side: int, count: int, rng: Generator, change: Change | None = None
    ) -> list[Sample]:
        """Each sample is a scene of its own, so there is no image to share."""
        samples = [self.crop(index, side, rng) for _ in range(count)]
        return [Sample(*change(s.input, s.gt, rng)) for s in samples] if change else samples

    def crop(self, index: int, side: int, rng: Generator) -> Sample:
        is_close = rng.random() < self.mix.close_up
        zoom = rng.uniform(0.35, 0.6) if is_close else 1.0
        scene = self._scene(side, zoom, rng)
        # Most photos are grey on average, so a model learns to remove real colour from the rest.
        if rng.random() < self.colourful:
            scene = max(scene, self._scene(side, zoom, rng), key=lambda s: mean_saturation(s.gt))
        if not is_close and (sample := self._with_real_shadow(scene, side, rng)):
            return sample
        if is_close:
            lighting = self.mix.draw_one_colour(rng)
        else:
            lighting = self.mix.draw(rng, is_rendered=isinstance(scene, PaintedScene))
        if isinstance(scene, PaintedScene) and lighting.replaces_room_light:
            scene = scene.in_light_tent()
        gain = _gt_gain(scene, lighting, rng)
        image, gt = photograph(scene, lighting, rng, gain), to_srgb(scene.gt * gain)
        if rng.random() < _GLINT_PROBABILITY:
            glints, white = staging.draw_glints((side, side), rng), rng.uniform(0.94, 1)
            image, gt = (each + (white - each) * glints for each in (to_float(image), gt))
        return Sample(convert(image, np.uint8), gt)

    def _with_real_shadow(self, scene: Scene, side: int, rng: Generator) -> Sample | None:
        """The scene with a real shadow, or None if this sample gets lamps instead."""
        gt = scene.gt
        if isinstance(scene, ShadowedScene) and rng.random() < self.mix.own_shadow:
            light = shadows.vary_shadow(gt, scene.shadowed, rng)
        elif self.real_pairs and rng.random() < self.mix.borrowed_shadow:
            lender = self.real_pairs[int(rng.integers(len(self.real_pairs)))]
            views = self._views(lender.files, side, rng.uniform(0.55, 1), rng)
            shadow = np.rot90(shadows.measure_shadow(*views), int(rng.integers(4)))
            light = shadows.cast_shadow(gt, shadow, rng)
        else:
            return None
        return Sample(camera.develop(light, gt, rng), to_srgb(gt))

    def _scene(self, side: int, zoom: float, rng: Generator) -> Scene:
        """A random scene. `zoom` below 1 narrows the view of it."""
        capture = self._draw(rng)
        if capture.shading:
            return self._repainted(capture.shading, side, zoom, rng)
        views = self._views(capture.files, side, zoom * rng.uniform(0.5, 1), rng)
        if not capture.shots:
            return staging.stage(views[0], rng)
        gt, shots = (views[0], views[1:]) if capture.gt else (np.mean(views, 0), views)
        if capture.kind == "pairs":  # Its two photos often differ in exposure and white balance.
            whole = (self._cached(path, self._read) for path in reversed(capture.files))
            gt = gt / camera.gain_where_lit(*(to_linear(image[::4, ::4]) for image in whole))
        return scene_from(gt, shots, rng)

    def _repainted(self, path: Path, side: int, zoom: float, rng: Generator) -> Scene:
        """A crop of a rendered scene, painted with the textures of another scene."""
        shading, other = (
            self._cached(file, Shading.read) for file in (path, self._draw(rng).shading or path)
        )
        size = size_of(shading.label)
        square = random_square(size, max(1, int(min(size) * zoom * rng.uniform(0.7, 1))), rng)
        return paint(shading.cropped(*square), other.prints, (side, side), rng)

    def _draw(self, rng: Generator) -> Capture:
        return self.captures[int(np.searchsorted(self._odds, rng.uniform(0, self._odds[-1])))]

    def _views(
        self, files: Sequence[Path], side: int, fraction: float, rng: Generator
    ) -> list[Image]:
        """The same random crop of each file, in linear light. Its side is `fraction` of theirs."""
        images = [self._cached(path, self._read) for path in files]
        size = size_of(images[0])
        square = random_square(size, max(1, int(min(size) * fraction)), rng)
        return [to_linear(resize(image[square], (side, side))) for image in images]

    def _read(self, path: Path) -> Image:
        return shrink(read_image(path), max(448, 2 * max(self.size)))

    def _cached(self, path: Path, read: Callable[[Path], Loaded]) -> Loaded:
        if path not in self._loaded:
            self._loaded[path] = read(path)
            self._loaded_bytes += self._loaded[path].nbytes
            while self._loaded_bytes > _CACHE_BYTES and len(self._loaded) > 1:
                self._loaded_bytes -= self._loaded.popitem(last=False)[1].nbytes
        return self._loaded[path]


def _gt_gain(scene: Scene, lighting: Lighting, rng: Generator) -> float:
    """The factor on the ground truth's exposure, which a model must infer from the input.

    - A photo under coloured lamps is brought to a standard brightness.
    - A rendered scene under coloured lamps, and any scene under white lamps alone, keeps its
      exposure, unless it is dim.
    - A sunlit rendered scene keeps its exposure, so that dim white paper beside a shadow is lifted.
    - The other pairs are sometimes dimmed, to show that a dark photo may be right as it is.
    """
    level, is_rendered = camera.white_level(scene.gt), isinstance(scene, PaintedScene)
    if lighting.hides_exposure and not is_rendered:
        return min(camera.GT_LEVEL / level, _MAX_GAIN)
    if lighting.replaces_room_light:
        return float(np.clip(_DIMMEST_WHITE / level, 1, _MAX_GAIN))
    if lighting.kind == "sunlit" and is_rendered:
        return 1.0
    return log_uniform(rng, 0.35, 1) if rng.random() < 0.3 else 1.0
