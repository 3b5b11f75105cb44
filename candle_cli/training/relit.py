"""Training samples that are made on the fly, by putting white-lit scenes under synthetic lamps."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, convert, resize, shrink, size_of
from candle_cli.imaging.color import mean_saturation, to_linear, to_srgb
from candle_cli.imaging.io import read_image
from candle_cli.imaging.sizes import Size
from candle_cli.synthetic import camera, shadows, staging
from candle_cli.synthetic.captures import Capture
from candle_cli.synthetic.lamps import LightMix
from candle_cli.synthetic.painting import paint
from candle_cli.synthetic.scenes import Scene, ShadowedScene, photograph, scene_from
from candle_cli.synthetic.shading import Shading
from candle_cli.training.sources import Sample, random_square

_CACHE_BYTES = 1_200_000_000
_VALIDATION_SEED = 20260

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

    def crops(self, index: int, side: int, count: int, rng: Generator) -> list[Sample]:
        """Each sample is a scene of its own, so there is no image to share."""
        return [self.crop(index, side, rng) for _ in range(count)]

    def crop(self, index: int, side: int, rng: Generator) -> Sample:
        is_close = _happens(self.mix.close_up, rng)
        zoom = rng.uniform(0.35, 0.6) if is_close else 1.0
        scene = self._scene(side, zoom, rng)
        # Most photos are grey on average, so a model learns to remove real colour from the rest.
        if _happens(self.colourful, rng):
            scene = max(scene, self._scene(side, zoom, rng), key=lambda s: mean_saturation(s.gt))
        image = None if is_close else self._with_real_shadow(scene, side, rng)
        if image is None:
            image = photograph(scene, self.mix, rng, one_colour=is_close)
        return Sample(image, to_srgb(scene.gt))

    def _with_real_shadow(self, scene: Scene, side: int, rng: Generator) -> Image | None:
        """The scene's image with a real shadow, or None if this sample gets lamps instead."""
        if isinstance(scene, ShadowedScene):
            is_drawn = _happens(self.mix.own_shadow, rng)
            return shadows.with_own_shadow(scene, rng) if is_drawn else None
        if not (self.real_pairs and _happens(self.mix.borrowed_shadow, rng)):
            return None
        lender = self.real_pairs[int(rng.integers(len(self.real_pairs)))]
        gt, shadowed = self._views(lender.files, side, rng.uniform(0.55, 1), rng)
        shadow = np.rot90(shadows.measure_shadow(gt, shadowed), int(rng.integers(4)))
        return shadows.with_borrowed_shadow(scene, shadow, rng)

    def _scene(self, side: int, zoom: float, rng: Generator) -> Scene:
        """A random scene. `zoom` below 1 narrows the view of it."""

        def view(smallest: float, largest: float) -> Image:
            photo = self._draw(rng).files[:1]
            return self._views(photo, side, zoom * rng.uniform(smallest, largest), rng)[0]

        capture = self._draw(rng)
        if capture.shading:
            return self._repainted(capture.shading, side, zoom, rng)
        if not capture.shots:
            return staging.stage(view, rng)
        views = self._views(capture.files, side, zoom * rng.uniform(0.55, 1), rng)
        if rng.random() < 0.15:  # Augmentation: shuffle the RGB channels.
            order = rng.permutation(3)
            views = [view[..., order] for view in views]
        gt, shots = (views[0], views[1:]) if capture.gt else (np.mean(views, 0), views)
        exposure = camera.GT_LEVEL / camera.white_level(gt)
        return scene_from(gt * exposure, [shot * exposure for shot in shots], rng)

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
        read = self._read_photo if len(files) == 1 else self._read_shot
        images = [self._cached(path, read) for path in files]
        size = size_of(images[0])
        square = random_square(size, max(1, int(min(size) * fraction)), rng)
        return [to_linear(resize(image[square], (side, side))) for image in images]

    def _read_shot(self, path: Path) -> Image:
        return shrink(read_image(path), max(448, 2 * max(self.size)))

    def _read_photo(self, path: Path) -> Image:
        return convert(to_srgb(staging.neutralise(to_linear(self._read_shot(path)))), np.uint8)

    def _cached(self, path: Path, read: Callable[[Path], Loaded]) -> Loaded:
        if path not in self._loaded:
            self._loaded[path] = read(path)
            self._loaded_bytes += self._loaded[path].nbytes
            while self._loaded_bytes > _CACHE_BYTES and len(self._loaded) > 1:
                self._loaded_bytes -= self._loaded.popitem(last=False)[1].nbytes
        return self._loaded[path]


def _happens(probability: float, rng: Generator) -> bool:
    """A probability of 0 draws no number, so an option that is off leaves all samples the same."""
    return bool(probability) and rng.random() < probability
