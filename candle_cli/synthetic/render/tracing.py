"""Ray tracing a table-top into a `Shading`: camera rays, then shadow rays to lamps and sky."""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from candle_cli.imaging.arrays import Image, convert
from candle_cli.imaging.color import to_linear, to_srgb
from candle_cli.imaging.tiling import strips
from candle_cli.synthetic.relief import blur, blur_within, log_uniform
from candle_cli.synthetic.render.meshes import Array, RayCaster, dot, unit
from candle_cli.synthetic.render.tabletop import Lamp, Tabletop
from candle_cli.synthetic.shading import BACKDROPS, Shading, encode_light

_RAYS_AT_ONCE = 2**18
_SKY_RAYS = 2
_SKY_REACH = 0.6
_LIFT = 0.003
"""Shadow rays start this far above a surface, so that they do not hit it."""


class _Surfaces:
    """All objects joined into one mesh, with a random gloss and roughness for each part."""

    def __init__(self, table: Tabletop, rng: Generator) -> None:
        objects = table.objects
        first_points = np.cumsum([0, *(len(mesh.points) for mesh in objects)])
        part_counts = [int(mesh.parts.max()) + 1 for mesh in objects]
        first_parts = np.cumsum([0, *part_counts])
        points, self.normals, self.uv = (
            np.concatenate([getattr(mesh, name) for mesh in objects], dtype=np.float32)
            for name in ("points", "normals", "uv")
        )
        self.faces = np.concatenate([t.faces + first_points[n] for n, t in enumerate(objects)])
        self.labels = np.concatenate([t.parts + first_parts[n] for n, t in enumerate(objects)])
        self.caster = RayCaster(points, self.faces)
        self.textures = {
            int(first_parts[n]): t.texture for n, t in enumerate(objects) if t.texture is not None
        }
        count = self.count = int(first_parts[-1])
        self.sharpness = np.array([log_uniform(rng, 8, 200) for _ in range(count)], np.float32)
        # Fur and cloth: normals that scatter from one pixel to the next.
        self.roughness = (rng.uniform(0.03, 0.12, count) * (rng.random(count) < 0.12)).astype("f4")
        self.roughness[:BACKDROPS] *= 0.4

    def albedo(self, label: Array, uv: Array) -> Array:
        albedo = np.zeros((len(label), 3), np.float32)
        for number, texture in self.textures.items():
            shown = np.flatnonzero(label == number)
            x, y = ((uv[shown] % 1) * (np.array(texture.shape[1::-1]) - 1)).round().astype(int).T
            albedo[shown] = to_linear(texture[y, x])
        return albedo


def trace(table: Tabletop, prints: Image, side: int, samples: int, rng: Generator) -> Shading:
    surfaces, lamps = _Surfaces(table, rng), len(table.lamps)
    light = np.zeros((3 * lamps + 1, side, side), np.float32)
    albedo = np.zeros((side, side, 3), np.float32)
    label, uv = np.zeros((side, side), np.uint8), np.zeros((side, side, 2), np.uint8)
    for rows in strips(side, max(1, _RAYS_AT_ONCE // side)):
        grain = rng.standard_normal((label[rows].size, 3), np.float32)
        for sample in range(samples):
            # A low-discrepancy sequence, which starts at the pixel's centre.
            offset = (0.5 + sample * np.array([0.7549, 0.5698])) % 1
            view = _view_rays(table, side, rows, offset)
            hits = surfaces.caster.first_hits(table.eye, view)
            points = np.float32(table.eye) + view * np.minimum(hits.distance, 50)[:, None]
            corners, part = surfaces.faces.take(hits.face, 0), surfaces.labels[hits.face]
            normals, texels = (
                np.einsum("nc,nci->ni", hits.weights, values.take(corners, 0))
                for values in (surfaces.normals, surfaces.uv)
            )
            normals = unit(normals) * np.where(dot(normals, view) > 0, -1, 1).astype("f")[:, None]
            if sample == 0:  # Labels cannot be averaged.
                label[rows] = part.reshape(-1, side)
                uv[rows] = _print_places(points, normals).reshape(-1, side, 2)
            albedo[rows] += surfaces.albedo(part, texels).reshape(-1, side, 3)
            points += _LIFT * normals
            sky = _sky(surfaces.caster, points, normals, view, rng)
            normals = unit(normals + grain * surfaces.roughness[part, None])
            lit = _lamps(surfaces, table.lamps, points, normals, view, part, rng)
            light[:, rows] += np.stack([*lit, sky]).reshape(len(light), -1, side)

    light /= samples
    seen = np.stack([_smooth_penumbra(share) for share in light[2 * lamps : -1]])
    diffuse, specular, ambient = light[:lamps] * seen, light[lamps : 2 * lamps] * seen, light[-1]
    peaks = np.maximum(diffuse.max((1, 2), keepdims=True), 1e-6)
    return Shading(
        diffuse=encode_light(diffuse / peaks),
        specular=encode_light(specular / peaks),
        ambient=encode_light(_smooth_sky(ambient, label)),
        albedo=convert(to_srgb(albedo / samples), np.uint8),
        label=label,
        uv=uv,
        scanned=np.isin(np.arange(surfaces.count), list(surfaces.textures)),
        prints=prints,
    )


def _smooth_sky(ambient: Array, label: Array) -> Array:
    """Few rays leave the sky's light grainy. That shows most on the table, so blur more there."""
    is_backdrop = label < BACKDROPS
    wide = blur_within(ambient, is_backdrop, len(label) / 80)
    return np.where(is_backdrop, wide, cv2.bilateralFilter(ambient, 5, 0.3, 2))


def _smooth_penumbra(seen: Array) -> Array:
    """Few rays leave a wide penumbra grainy. Blur it, and leave hard edges as they are."""
    width = np.clip(3 * blur(4 * seen * (1 - seen), 1.5) - 0.5, 0, 1)
    return seen + (blur(seen, 1.3) - seen) * width


def _view_rays(table: Tabletop, side: int, rows: slice, offset: Array) -> Array:
    forward = table.target - table.eye
    right = unit(np.cross(forward, [0, 0, 1]))
    down = unit(np.cross(forward, right))
    x, y = ((np.arange(side) + shift) * 2 / side - 1 for shift in offset)
    rays = forward + x[None, :, None] * right + y[rows, None, None] * down
    return unit(rays.reshape(-1, 3).astype(np.float32))


def _print_places(points: Array, normals: Array) -> Array:
    """Texture coordinates: from above on flat surfaces, else from the front. They mirror at 255."""
    x, y, z = points.T
    places = np.where(np.abs(normals[:, 2]) > 0.6, [x, -y], [x + 0.5 * y, -z]).T
    return np.abs((places * 85 + 128 + 255) % 510 - 255).round()


def _scatter(count: int, rng: Generator) -> Array:
    return unit(rng.standard_normal((count, 3), np.float32))


def _lamps(
    surfaces: _Surfaces,
    lamps: Sequence[Lamp],
    points: Array,
    normals: Array,
    view: Array,
    part: Array,
    rng: Generator,
) -> list[Array]:
    """Return every lamp's diffuse light, then every lamp's highlights, then their visibility."""
    diffuse, specular, seen = [], [], []
    scatter, sharpness = _scatter(len(points), rng), surfaces.sharpness[part]
    for lamp in lamps:
        towards = np.float32(lamp.position) - points
        squared = dot(towards, towards)
        aimed = unit(towards + np.float32(lamp.radius) * scatter)
        seen.append(surfaces.caster.is_clear(points, aimed, np.sqrt(squared)))
        arriving = 1 / (squared + 0.5)
        towards = unit(towards)
        facing = np.maximum(dot(normals, towards), 0)
        glint = np.exp(np.maximum(sharpness * (dot(normals, unit(towards - view)) - 1), -20))
        diffuse.append(facing * arriving)
        specular.append(glint * arriving * (facing > 0))
    return diffuse + specular + seen


def _sky(caster: RayCaster, points: Array, normals: Array, view: Array, rng: Generator) -> Array:
    """Soft light from above and from behind the camera, with ambient occlusion."""
    open_sky = np.zeros(len(points), np.float32)
    for _ in range(_SKY_RAYS):
        directions = unit(normals + 0.99 * _scatter(len(points), rng))
        open_sky += caster.is_clear(points, directions, _SKY_REACH)
    facing = np.maximum(normals[:, 2], -dot(normals, view))
    return (0.25 + 0.75 * open_sky / _SKY_RAYS) * (0.55 + 0.45 * facing)
