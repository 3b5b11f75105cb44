"""A random cluttered table-top: its things, its camera and its lamps.

z is up, and the camera sees about 1 to each side of the origin.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from candle_cli.synthetic import shapes
from candle_cli.synthetic.meshes import Mesh
from candle_cli.synthetic.rays import Array
from candle_cli.synthetic.relief import log_uniform

LAMPS = 5
BACKDROPS = 2
"""The first things are the table and the wall."""
_MAX_SCANS = 12

Scan = Callable[[], Mesh]
"""Gives a random scanned object."""


@dataclass(frozen=True)
class Lamp:
    position: Array
    radius: float


@dataclass(frozen=True)
class Tabletop:
    things: list[Mesh]
    eye: Array
    target: Array
    lamps: list[Lamp]


def arrange(scan: Scan | None, rng: Generator) -> Tabletop:
    elevation = rng.uniform(40, 88) if rng.random() < 0.8 else rng.uniform(15, 40)
    wall = rng.uniform(1.3, 2.5) if elevation < 40 else 12
    things = [
        shapes.box([1, 1, 0.001]).placed(40, 0, 0, -0.04),
        shapes.box([1, 0.001, 0.5]).placed(40, 0, wall, -1),
        *_furnish(scan, rng),
    ]
    # Lamps stay in front of a wall that is in view.
    widest = 95 if elevation < 40 else 145
    azimuths = np.linspace(-widest, widest, LAMPS) + rng.uniform(-15, 15, LAMPS)
    lamps = [_lamp(azimuth, wall, rng) for azimuth in azimuths]
    things += (_blocker(lamp, rng) for lamp in lamps if elevation > 40 and rng.random() < 0.25)
    eye = _on_sphere(rng.uniform(-20, 20), elevation, rng.uniform(2.8, 6))
    return Tabletop(things, eye, np.array([0, 0, 0.2]), lamps)


def _furnish(scan: Scan | None, rng: Generator) -> list[Mesh]:
    layout = rng.choice(["single", "standing", "clutter"], p=[0.2, 0.2, 0.6])
    taken: list[tuple[float, float, float]] = []

    def put(mesh: Mesh, size: float, spread: float, z: float = 0.0) -> Mesh:
        """At the freest of a few places."""
        places = rng.uniform(-spread, spread, (6, 2))
        gaps = [np.hypot(*(places - (x, y)).T) - radius for x, y, radius in taken]
        x, y = places[np.min(gaps, 0).argmax() if gaps else 0]
        taken.append((x, y, size / 2))
        return _spun(mesh, rng).placed(size, x, y, z)

    things = []
    if layout == "clutter" and rng.random() < 0.5:  # Sheets of paper, and books.
        for layer in range(rng.integers(1, 6)):
            sides = [1, rng.uniform(0.4, 1), 0.002 if rng.random() < 0.7 else rng.uniform(0, 0.12)]
            things.append(put(shapes.box(sides), rng.uniform(0.6, 1.6), 0.9, 0.003 * layer))
        taken.clear()
    if layout == "single":
        for number in range(rng.integers(1, 4)):
            size = rng.uniform(0.5, 1.0) if number else rng.uniform(1.0, 1.8)
            is_lump = rng.random() < 0.3
            things.append(put(shapes.lump(rng) if is_lump else _thing(scan, rng), size, 0.35))
    elif layout == "standing":
        typical = rng.uniform(0.4, 0.85)
        for _ in range(rng.integers(5, 18)):
            mesh = scan() if scan and rng.random() < 0.35 else shapes.bottle(rng)
            things.append(put(mesh, typical * rng.uniform(0.6, 1.3), 0.95))
    else:
        for number in range(rng.integers(5, 24)):
            mesh = _thing(scan if number < _MAX_SCANS else None, rng)
            things.append(put(mesh, log_uniform(rng, 0.3, 1.0), 1.1))
        for _ in range(rng.integers(10, 50) * (rng.random() < 0.4)):  # Small bits.
            things.append(put(shapes.box(rng.uniform(0.3, 1, 3)), rng.uniform(0.05, 0.2), 1.1))
    return things


def _thing(scan: Scan | None, rng: Generator) -> Mesh:
    if scan and rng.random() < 0.75:
        mesh = scan()
        lies_down = rng.random() < 0.3
        return mesh.turned(_rotation("x", 90)) if lies_down else mesh
    if rng.random() < 0.25:
        return shapes.box(rng.uniform(0.15, 1, 3))
    makers = (shapes.bottle, shapes.rod, shapes.rod, shapes.lattice, shapes.lump)
    return makers[rng.integers(len(makers))](rng)


def _lamp(azimuth: float, wall: float, rng: Generator) -> Lamp:
    distance = log_uniform(rng, 2.3, 7)
    position = _on_sphere(azimuth, rng.triangular(15, 30, 65), distance)
    position[1] = min(position[1], wall - 0.6)
    return Lamp(position, distance * log_uniform(rng, 0.008, 0.1))


def _blocker(lamp: Lamp, rng: Generator) -> Mesh:
    """Something that stands out of view, and throws its shadow across the table."""
    towards = lamp.position[:2] / np.hypot(*lamp.position[:2])
    x, y = towards * rng.uniform(1.8, 2.1) + towards[::-1] * (1, -1) * rng.uniform(-0.9, 0.9)
    mesh = shapes.bottle(rng) if rng.random() < 0.4 else shapes.box([rng.uniform(0.2, 1), 0.2, 1])
    return _spun(mesh, rng).placed(rng.uniform(0.7, 1.4), x, y)


def _rotation(axis: str, degrees: float) -> Array:
    return np.asarray(Rotation.from_euler(axis, degrees, degrees=True).as_matrix())


def _spun(mesh: Mesh, rng: Generator) -> Mesh:
    return mesh.turned(_rotation("z", rng.uniform(0, 360)))


def _on_sphere(azimuth: float, elevation: float, distance: float) -> Array:
    """Degrees. Azimuth 0 is in front of the table."""
    turn, rise = np.radians([azimuth, elevation])
    level = np.cos(rise)
    return distance * np.array([np.sin(turn) * level, -np.cos(turn) * level, np.sin(rise)])
