"""A random cluttered table-top: its objects, its camera and its lamps.

z is up, and the camera sees about 1 unit to each side of the origin. The objects are scanned meshes
and the simple shapes at the end of this file.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from candle_cli.synthetic.relief import log_uniform
from candle_cli.synthetic.render.meshes import Array, Mesh

LAMPS = 5
_MAX_SCANS = 12

_SECTORS = 24

Scan = Callable[[], Mesh]
"""Returns a random scanned object."""


@dataclass(frozen=True)
class Lamp:
    position: Array
    radius: float


@dataclass(frozen=True)
class Tabletop:
    objects: list[Mesh]
    eye: Array
    target: Array
    lamps: list[Lamp]


def arrange(scan: Scan | None, rng: Generator) -> Tabletop:
    elevation = rng.uniform(40, 88) if rng.random() < 0.8 else rng.uniform(15, 40)
    wall = rng.uniform(1.3, 2.5) if elevation < 40 else 12
    objects = [
        box([1, 1, 0.001]).placed(40, 0, 0, -0.04),
        box([1, 0.001, 0.5]).placed(40, 0, wall, -1),
        *_furnish(scan, rng),
    ]
    # Lamps stay in front of a wall that is in view.
    widest = 95 if elevation < 40 else 145
    azimuths = np.linspace(-widest, widest, LAMPS) + rng.uniform(-15, 15, LAMPS)
    lamps = [_lamp(azimuth, wall, rng) for azimuth in azimuths]
    objects += (_blocker(lamp, rng) for lamp in lamps if elevation > 40 and rng.random() < 0.25)
    eye = _on_sphere(rng.uniform(-20, 20), elevation, rng.uniform(2.8, 6))
    return Tabletop(objects, eye, np.array([0, 0, 0.2]), lamps)


def _furnish(scan: Scan | None, rng: Generator) -> list[Mesh]:
    layout = rng.choice(["single", "standing", "clutter"], p=[0.2, 0.2, 0.6])
    taken: list[tuple[float, float, float]] = []

    def put(mesh: Mesh, size: float, spread: float, z: float = 0.0) -> Mesh:
        """Place the mesh at the emptiest of a few random positions."""
        places = rng.uniform(-spread, spread, (6, 2))
        gaps = [np.hypot(*(places - (x, y)).T) - radius for x, y, radius in taken]
        x, y = places[np.min(gaps, 0).argmax() if gaps else 0]
        taken.append((x, y, size / 2))
        return _rotated_randomly(mesh, rng).placed(size, x, y, z)

    objects = []
    if layout == "clutter" and rng.random() < 0.5:  # Sheets of paper, and books.
        for layer in range(rng.integers(1, 6)):
            sides = [1, rng.uniform(0.4, 1), 0.002 if rng.random() < 0.7 else rng.uniform(0, 0.12)]
            objects.append(put(box(sides), rng.uniform(0.6, 1.6), 0.9, 0.003 * layer))
        taken.clear()
    if layout == "single":
        for number in range(rng.integers(1, 4)):
            size = rng.uniform(0.5, 1.0) if number else rng.uniform(1.0, 1.8)
            is_lump = rng.random() < 0.3
            objects.append(put(lump(rng) if is_lump else _random_object(scan, rng), size, 0.35))
    elif layout == "standing":
        typical = rng.uniform(0.4, 0.85)
        for _ in range(rng.integers(5, 18)):
            mesh = scan() if scan and rng.random() < 0.35 else bottle(rng)
            objects.append(put(mesh, typical * rng.uniform(0.6, 1.3), 0.95))
    else:
        for number in range(rng.integers(5, 24)):
            mesh = _random_object(scan if number < _MAX_SCANS else None, rng)
            objects.append(put(mesh, log_uniform(rng, 0.3, 1.0), 1.1))
        for _ in range(rng.integers(10, 50) * (rng.random() < 0.4)):  # Small bits.
            objects.append(put(box(rng.uniform(0.3, 1, 3)), rng.uniform(0.05, 0.2), 1.1))
    return objects


def _random_object(scan: Scan | None, rng: Generator) -> Mesh:
    if scan and rng.random() < 0.75:
        mesh = scan()
        lies_down = rng.random() < 0.3
        return mesh.rotated(_rotation("x", 90)) if lies_down else mesh
    if rng.random() < 0.25:
        return box(rng.uniform(0.15, 1, 3))
    makers = (bottle, rod, rod, lattice, lump)
    return makers[rng.integers(len(makers))](rng)


def _lamp(azimuth: float, wall: float, rng: Generator) -> Lamp:
    distance = log_uniform(rng, 2.3, 7)
    position = _on_sphere(azimuth, rng.triangular(15, 30, 65), distance)
    position[1] = min(position[1], wall - 0.6)
    return Lamp(position, distance * log_uniform(rng, 0.008, 0.1))


def _blocker(lamp: Lamp, rng: Generator) -> Mesh:
    """An object outside the view that casts its shadow across the table."""
    towards = lamp.position[:2] / np.hypot(*lamp.position[:2])
    x, y = towards * rng.uniform(1.8, 2.1) + towards[::-1] * (1, -1) * rng.uniform(-0.9, 0.9)
    mesh = bottle(rng) if rng.random() < 0.4 else box([rng.uniform(0.2, 1), 0.2, 1])
    return _rotated_randomly(mesh, rng).placed(rng.uniform(0.7, 1.4), x, y)


def _rotation(axis: str, degrees: float) -> Array:
    return np.asarray(Rotation.from_euler(axis, degrees, degrees=True).as_matrix())


def _rotated_randomly(mesh: Mesh, rng: Generator) -> Mesh:
    return mesh.rotated(_rotation("z", rng.uniform(0, 360)))


def _on_sphere(azimuth: float, elevation: float, distance: float) -> Array:
    """A point at these angles, in degrees. Azimuth 0 is in front of the table."""
    angle, rise = np.radians([azimuth, elevation])
    level = np.cos(rise)
    return distance * np.array([np.sin(angle) * level, -np.cos(angle) * level, np.sin(rise)])


def _grid_faces(rows: int, columns: int) -> Array:
    corner = (np.arange(rows - 1)[:, None] * columns + np.arange(columns - 1)).ravel()
    offsets = np.array([0, 1, columns + 1, 0, columns + 1, columns])
    return (corner[:, None] + offsets).reshape(-1, 3)


def _cube() -> Mesh:
    side = np.array([[-1, -1, 1], [1, -1, 1], [-1, 1, 1], [1, 1, 1]]) / 2
    points = [np.roll(side * sign, axis, 1) for axis in range(3) for sign in (1, -1)]
    faces = [_grid_faces(2, 2) + 4 * number for number in range(6)]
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
    faces = _grid_faces(len(radii), _SECTORS + 1)
    return Mesh.of(_revolved(radii, heights), faces, np.repeat(bands, 2 * _SECTORS))


def rod(rng: Generator) -> Mesh:
    """A pen or a bent cable, lying down."""
    along = np.linspace(0, 1, 16)
    points = _revolved(np.pad(np.full(14, log_uniform(rng, 0.008, 0.05)), 1), along)[:, ::-1].copy()
    points[:, 1] += np.sin(points[:, 0] * rng.uniform(2, 9)) * rng.choice([0, 0.12])
    points[:, 2] += points[:, 0] * rng.uniform(0, 0.5) * (rng.random() < 0.5)
    return Mesh.of(points, _grid_faces(len(along), _SECTORS + 1))


def lattice(rng: Generator) -> Mesh:
    """A frame of thin struts, which casts a complex shadow."""
    struts = []
    for _ in range(rng.integers(8, 30)):
        sides = np.roll([1, *[rng.uniform(0.015, 0.05)] * 2], rng.integers(3))
        struts.append(box(sides).points + rng.integers(-2, 3, 3) / 4 * (sides < 1))
    faces = [_CUBE.faces + number * len(_CUBE.points) for number in range(len(struts))]
    return Mesh.of(np.concatenate(struts), np.concatenate(faces))


def lump(rng: Generator) -> Mesh:
    """A randomly deformed ball."""
    angles = np.linspace(0, np.pi, 20)
    ball = _revolved(np.sin(angles), -np.cos(angles))
    radius, roughness = np.ones(len(ball)), rng.uniform(0, 0.4)
    for frequency in (2, 2, 3, 4, 6):
        phase = ball @ rng.normal(0, frequency, 3) + rng.uniform(0, 7)
        radius += roughness / frequency * np.sin(phase)
    points = ball * radius[:, None] * rng.uniform(0.5, 1, 3)
    return Mesh.of(points, _grid_faces(len(angles), _SECTORS + 1))
