"""A random cluttered table-top: its objects, its camera and its lamps.

z is up, and the camera sees about 1 unit to each side of the origin. The objects are scanned
meshes, cut-out photos and simple shapes.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from candle_cli.synthetic.relief import log_uniform
from candle_cli.synthetic.render.meshes import Array, Mesh, joined
from candle_cli.synthetic.render.shapes import bottle, box, cloth, lattice, lump, rod

LAMPS = 5

Supply = Callable[[], Mesh]
"""Returns a random object of one kind."""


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


def arrange(scan: Supply | None, cutout: Supply | None, rng: Generator) -> Tabletop:
    elevation = rng.triangular(38, 45, 90) if rng.random() < 0.85 else rng.uniform(18, 38)
    wall = rng.uniform(1.3, 2.5) if elevation < 38 else 12

    def random_object() -> Mesh:
        kind = rng.random()
        if cutout and kind < 0.4:  # It leans towards the camera.
            turned = cutout().rotated(_rotation("z", rng.normal(0, 30)))
            return turned.rotated(_rotation("x", (90 - elevation) * rng.uniform(0.4, 1.3)))
        if scan and kind < 0.75:
            lies_down = rng.random() < 0.3
            return _rotated_randomly(scan().rotated(_rotation("x", 90 * lies_down)), rng)
        if rng.random() < 0.25:
            return _rotated_randomly(box(rng.uniform(0.15, 1, 3)), rng)
        makers = (bottle, bottle, rod, rod, lattice, lump)
        return _rotated_randomly(makers[rng.integers(len(makers))](rng), rng)

    room = [
        box([1, 1, 0.001]).placed(40, 0, 0, -0.05),
        box([1, 0.001, 0.5]).placed(40, 0, wall, -1),
    ]
    objects = [_cover(rng), joined(room), *_furnish(random_object, rng)]
    # Lamps stay in front of a wall that is in view.
    widest = 95 if elevation < 38 else 145
    azimuths = np.linspace(-widest, widest, LAMPS) + rng.uniform(-15, 15, LAMPS)
    lamps = [_lamp(azimuth, wall, rng) for azimuth in azimuths]
    blocked = [lamp for lamp in lamps if elevation > 38 and rng.random() < 0.35]
    objects += (_blocker(random_object(), lamp, rng) for lamp in blocked)
    eye = _on_sphere(rng.uniform(-20, 20), elevation, rng.uniform(2.8, 6))
    return Tabletop(objects, eye, np.array([0, 0, 0.2]), lamps)


def _cover(rng: Generator) -> Mesh:
    """The cloth or board that lies on the table. Its edge may be in view."""
    sheet = cloth(rng) if rng.random() < 0.5 else box([1, 1, 0.001])
    side = rng.uniform(3.5, 5.5)
    x, y = rng.normal(0, 0.8, 2) if rng.random() < 0.45 else (0, 0.3)
    sheet = sheet.placed(side, 0, 0, -0.008).rotated(_rotation("z", rng.uniform(0, 360)))
    return sheet.moved(np.array([x, y, 0]))


def _furnish(random_object: Supply, rng: Generator) -> list[Mesh]:
    layout = rng.choice(["few", "standing", "clutter"], p=[0.3, 0.14, 0.56])
    taken: list[tuple[float, float, float]] = []

    def put(mesh: Mesh, size: float, spread: float, z: float = 0.0) -> Mesh:
        """Place the mesh at the emptiest of a few random positions."""
        places = rng.uniform(-spread, spread, (6, 2))
        gaps = [np.hypot(*(places - (x, y)).T) - radius for x, y, radius in taken]
        x, y = places[np.min(gaps, 0).argmax() if gaps else 0]
        taken.append((x, y, size / 2))
        return mesh.placed(size, x, y, z)

    objects = []
    if rng.random() < (0.4 if layout == "clutter" else 0.1):  # Sheets of paper, and books.
        for layer in range(rng.integers(1, 6)):
            sides = [1, rng.uniform(0.4, 1), 0.002 if rng.random() < 0.7 else rng.uniform(0, 0.12)]
            sheet = _rotated_randomly(box(sides), rng)
            objects.append(put(sheet, rng.uniform(0.7, 1.9), 0.9, 0.003 * layer))
        taken.clear()
    if layout == "few":
        for number in range(rng.integers(1, 6)):
            size, spread = (rng.uniform(0.5, 1.2), 0.8) if number else (rng.uniform(0.8, 1.6), 0.3)
            objects.append(put(random_object(), size, spread))
    elif layout == "standing":
        typical = rng.uniform(0.45, 1)
        for _ in range(rng.integers(3, 18)):
            mesh = random_object() if rng.random() < 0.3 else bottle(rng)
            objects.append(put(mesh, typical * rng.uniform(0.6, 1.3), 0.95))
    else:
        for _ in range(round(log_uniform(rng, 6, 36))):
            objects.append(put(random_object(), log_uniform(rng, 0.3, 1.2), 1.1))
        for _ in range(rng.integers(10, 70) * (rng.random() < 0.4)):  # Small bits.
            bit = _rotated_randomly(box(rng.uniform(0.3, 1, 3)), rng)
            objects.append(put(bit, rng.uniform(0.05, 0.2), 1.1))
    return objects


def _lamp(azimuth: float, wall: float, rng: Generator) -> Lamp:
    distance = log_uniform(rng, 2.3, 7)
    position = _on_sphere(azimuth, rng.triangular(15, 28, 60), distance)
    position[1] = min(position[1], wall - 0.6)
    return Lamp(position, distance * log_uniform(rng, 0.008, 0.1))


def _blocker(mesh: Mesh, lamp: Lamp, rng: Generator) -> Mesh:
    """Place the mesh outside the view, so that it casts its shadow across the table."""
    towards = lamp.position[:2] / np.hypot(*lamp.position[:2])
    x, y = towards * rng.uniform(1.8, 2.1) + towards[::-1] * (1, -1) * rng.uniform(-0.9, 0.9)
    return mesh.placed(rng.uniform(0.9, 1.6), x, y, rng.uniform(0, 0.6))


def _rotation(axis: str, degrees: float) -> Array:
    return np.asarray(Rotation.from_euler(axis, degrees, degrees=True).as_matrix())


def _rotated_randomly(mesh: Mesh, rng: Generator) -> Mesh:
    return mesh.rotated(_rotation("z", rng.uniform(0, 360)))


def _on_sphere(azimuth: float, elevation: float, distance: float) -> Array:
    """A point at these angles, in degrees. Azimuth 0 is in front of the table."""
    angle, rise = np.radians([azimuth, elevation])
    level = np.cos(rise)
    return distance * np.array([np.sin(angle) * level, -np.cos(angle) * level, np.sin(rise)])
