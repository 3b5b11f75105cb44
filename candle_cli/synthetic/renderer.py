"""Random table-tops from a folder of meshes and a folder of photos."""

import hashlib
from functools import lru_cache
from pathlib import Path

import numpy as np
from numpy.random import Generator

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, resize
from candle_cli.imaging.color import to_linear, to_srgb
from candle_cli.imaging.io import IMAGE_SUFFIXES, find_images, read_image
from candle_cli.storage.files import find_files, fingerprint
from candle_cli.synthetic import staging
from candle_cli.synthetic.meshes import MESH_SUFFIXES, Mesh, read_mesh, texture_of
from candle_cli.synthetic.painting import draw_print
from candle_cli.synthetic.shading import Shading
from candle_cli.synthetic.tabletop import arrange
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
        self.folders = [source, *filter(None, [textures])]
        self._read_mesh = lru_cache(128)(read_mesh)

    def fingerprint(self) -> str:
        """Of every file that a scene may be made from."""
        hashes = fingerprint(*self.meshes, *map(texture_of, self.meshes), *self.photos)
        return hashlib.sha256(hashes.encode()).hexdigest()

    def render(self, side: int, samples: int, rng: Generator) -> Shading:
        def scan() -> Mesh:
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
