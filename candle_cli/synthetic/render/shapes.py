"""Simple meshes of random proportions, for a table-top. z is up."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from candle_cli.synthetic.relief import log_uniform, smooth_noise
from candle_cli.synthetic.render.meshes import Array, Mesh, grid_faces, joined

_SECTORS = 24
_CLOTH_POINTS = 112


def _cube() -> Mesh:
    side = np.array([[-1, -1, 1], [1, -1, 1], [-1, 1, 1], [1, 1, 1]]) / 2
    points = [np.roll(side * sign, axis, 1) for axis in range(3) for sign in (1, -1)]
    faces = [grid_faces(2, 2) + 4 * number for number in range(6)]
    return Mesh.of(np.concatenate(points), np.concatenate(faces))


_CUBE = _cube()


def box(sides: Sequence[float] | Array) -> Mesh:
    return Mesh(_CUBE.points * sides, _CUBE.normals, _CUBE.faces, _CUBE.parts, _CUBE.uv)


def _revolved(radii: Array, heights: Array) -> Array:
    angle = np.linspace(0, 2 * np.pi, _SECTORS + 1)
    x, y = radii[:, None] * np.cos(angle), radii[:, None] * np.sin(angle)
    return np.stack([x, y, np.broadcast_to(heights[:, None], x.shape)], -1).reshape(-1, 3)


def bottle(rng: Generator) -> Mesh:
    """A can, a bottle or a cup, in three bands that are painted separately."""
    heights, radius = np.linspace(0, 1, 14), log_uniform(rng, 0.11, 0.35)
    shoulder = rng.uniform(0.5, 0.7)
    neck = rng.uniform(0.3, 0.5) if rng.random() < 0.5 else 1
    radii = radius * np.interp(heights, [shoulder, shoulder + 0.2], [1, neck])
    radii = np.append(radii, radii[-1] * np.array([0.9, 0.85, 0.8, 0]))
    depth = rng.uniform(0.3, 0.8) if rng.random() < 0.25 else 0.02
    heights = np.append(heights, [1, 1, 1 - depth, 1 - depth])
    bands = np.digitize(np.arange(len(radii) - 1), [rng.integers(1, 5), rng.integers(6, 14)])
    faces = grid_faces(len(radii), _SECTORS + 1)
    return Mesh.of(_revolved(radii, heights), faces, np.repeat(bands, 2 * _SECTORS))


def rod(rng: Generator) -> Mesh:
    """A pen or a bent cable, lying down."""
    along = np.linspace(0, 1, 16)
    points = _revolved(np.pad(np.full(14, log_uniform(rng, 0.008, 0.05)), 1), along)[:, ::-1].copy()
    points[:, 1] += np.sin(points[:, 0] * rng.uniform(2, 9)) * rng.choice([0, 0.12])
    points[:, 2] += points[:, 0] * rng.uniform(0, 0.5) * (rng.random() < 0.5)
    return Mesh.of(points, grid_faces(len(along), _SECTORS + 1))


def lattice(rng: Generator) -> Mesh:
    """A frame of thin struts, which casts a complex shadow."""
    struts = []
    for _ in range(rng.integers(8, 30)):
        sides = np.roll([1, *[rng.uniform(0.015, 0.05)] * 2], rng.integers(3))
        struts.append(box(sides).moved(rng.integers(-2, 3, 3) / 4 * (sides < 1)))
    return joined(struts)


def lump(rng: Generator) -> Mesh:
    """A randomly deformed ball."""
    angles = np.linspace(0, np.pi, 20)
    ball = _revolved(np.sin(angles), -np.cos(angles))
    radius, roughness = np.ones(len(ball)), rng.uniform(0, 0.4)
    for frequency in (2, 2, 3, 4, 6):
        phase = ball @ rng.normal(0, frequency, 3) + rng.uniform(0, 7)
        radius += roughness / frequency * np.sin(phase)
    points = ball * radius[:, None] * rng.uniform(0.5, 1, 3)
    return Mesh.of(points, grid_faces(len(angles), _SECTORS + 1))


def cloth(rng: Generator) -> Mesh:
    """A square of side 1, with folds and creases."""
    size = _CLOTH_POINTS, _CLOTH_POINTS
    height = np.zeros(size, np.float32)
    for _ in range(rng.integers(1, 4)):
        cells = int(rng.integers(5, 20))
        # A fold runs along each line where the noise is zero, and fades out here and there.
        folds = np.exp(-np.square(smooth_noise(size, cells, rng) * rng.uniform(2, 6)))
        strength = np.clip(smooth_noise(size, cells, rng) + rng.uniform(-0.3, 0.6), 0, 1.5)
        height += folds * strength * (log_uniform(rng, 0.04, 0.25) / cells)
    height += smooth_noise(size, 40, rng) * rng.uniform(0, 0.001)
    y, x = np.indices(size) / (_CLOTH_POINTS - 1)
    return Mesh.of(np.stack([x, y, height], -1).reshape(-1, 3), grid_faces(*size))
