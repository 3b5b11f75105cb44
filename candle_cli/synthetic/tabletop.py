"""A random cluttered table-top, described for Mitsuba."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.random import Generator

from candle_cli.imaging.images import Image
from candle_cli.synthetic.relief import log_uniform


def _surface(mi: Any, texture: Image, rng: Generator) -> dict[str, Any]:
    colour = {
        "type": "bitmap",
        "bitmap": mi.Bitmap(np.clip(texture, 0.01, 0.9)),
        "raw": True,
        "wrap_mode": "mirror",
    }
    bsdf = {
        "type": "principled",
        "base_color": colour,
        "roughness": rng.uniform(0.25, 0.9),
        "specular": rng.uniform(0, 0.8),
        "metallic": 0.7 * (rng.random() < 0.07),
    }
    return {"type": "twosided", "bsdf": bsdf}


def _lump(mi: Any, place: Any, surface: dict[str, Any], rng: Generator) -> Any:
    """A mesh between a ball, a vase and a carving."""
    rings, sectors = 48, 64
    v, u = np.meshgrid(np.linspace(0.01, 0.99, rings), np.linspace(0, 1, sectors), indexing="ij")
    around = 2 * np.pi * u
    ball = np.stack(
        [
            np.sin(np.pi * v) * np.cos(around),
            np.sin(np.pi * v) * np.sin(around),
            -np.cos(np.pi * v),
        ],
        -1,
    )
    radius = 1 + rng.uniform(0, 0.25) * np.sin(v * rng.uniform(4, 16) + rng.uniform(0, 7))
    roughness = rng.uniform(0, 0.3)
    for frequency in (2, 2, 3, 4, 6, 9, 12):
        radius += (
            roughness / frequency * np.sin(ball @ rng.normal(0, frequency, 3) + rng.uniform(0, 7))
        )
    matrix = np.array(place.matrix)
    points = (ball * radius[..., None]).reshape(-1, 3) @ matrix[:3, :3].T + matrix[:3, 3]
    corner = (np.arange(rings - 1)[:, None] * sectors + np.arange(sectors - 1)).ravel()
    faces = corner[:, None] + np.array([0, 1, sectors + 1, 0, sectors + 1, sectors])

    properties = mi.Properties()
    properties["bsdf"] = mi.load_dict(surface)
    mesh = mi.Mesh(
        "lump",
        len(points),
        2 * len(faces),
        props=properties,
        has_vertex_normals=True,
        has_vertex_texcoords=True,
    )
    buffers = mi.traverse(mesh)
    buffers["vertex_positions"] = points.astype(np.float32).ravel()
    buffers["faces"] = faces.astype(np.uint32).ravel()
    buffers["vertex_texcoords"] = np.stack([2 * u, v], -1).astype(np.float32).ravel()
    buffers.update()
    return mesh


def _thing(mi: Any, surface: dict[str, Any], size: float, spread: float, rng: Generator) -> Any:
    shape = rng.choice(["lump", "cube", "cylinder"], p=[0.5, 0.35, 0.15])
    sides = size * rng.uniform(0.45, 1.2, 3)
    if shape == "cube" and rng.random() < 0.4:
        sides[rng.integers(3)] *= 0.12
    x, y = rng.uniform(-spread, spread, 2)
    place = (
        mi.ScalarTransform4f()
        .translate([x, y, 0.9 * sides[2]])
        .rotate([0, 0, 1], rng.uniform(0, 360))
    )
    if shape == "cylinder":
        end = [*rng.normal(0, size, 2), rng.uniform(0, 3 * size)]
        rod = {"type": "cylinder", "p1": end, "radius": size * log_uniform(rng, 0.06, 0.7)}
        return mi.load_dict(
            rod | {"to_world": place.translate([0, 0, -0.7 * sides[2]]), "bsdf": surface}
        )
    place = place.rotate([1, 0, 0], rng.normal(0, 25) * (rng.random() < 0.3)).scale(sides.tolist())
    if shape == "lump":
        return _lump(mi, place, surface, rng)
    return mi.load_dict({"type": "cube", "to_world": place, "bsdf": surface})


def furnish(mi: Any, material: Callable[[], Image], rng: Generator) -> dict[str, Any]:
    """A table, a wall behind it, and things within about 1 of the origin. z is up."""
    is_dark = rng.random() < 0.25
    backdrop = [
        {"type": "diffuse", "reflectance": log_uniform(rng, 0.002, 0.02)}
        if is_dark
        else _surface(mi, material(), rng)
        for _ in range(2)
    ]
    stand = mi.ScalarTransform4f()
    wall = stand.translate([0, rng.uniform(1.2, 2.5), 0]).rotate([1, 0, 0], 90)
    shapes = [
        mi.load_dict({"type": "rectangle", "to_world": place.scale(3.5), "bsdf": bsdf})
        for place, bsdf in zip((stand, wall), backdrop, strict=True)
    ]
    is_single = rng.random() < (0.6 if is_dark else 0.15)
    paint = material()
    for _ in range(rng.integers(3, 7) if is_single else rng.integers(5, 18)):
        paint = paint if rng.random() < (0.8 if is_single else 0.1) else material()
        size, spread = (
            (rng.uniform(0.3, 0.7), 0.4) if is_single else (log_uniform(rng, 0.12, 0.5), 1.0)
        )
        shapes.append(_thing(mi, _surface(mi, paint, rng), size, spread, rng))
    return {f"shape{number}": shape for number, shape in enumerate(shapes)}


def _on_sphere(azimuth: float, elevation: float, distance: float) -> list[float]:
    """Degrees. Azimuth 0 is in front of the table."""
    turn, rise = np.radians([azimuth, elevation])
    return (
        distance
        * np.array([np.sin(turn) * np.cos(rise), -np.cos(turn) * np.cos(rise), np.sin(rise)])
    ).tolist()


def draw_camera(mi: Any, side: int, rng: Generator) -> Any:
    origin = _on_sphere(rng.uniform(-20, 20), rng.uniform(15, 85), 5)
    view = mi.ScalarTransform4f().look_at(origin, [0, 0, 0.35], [0, 0, 1])
    film = {"type": "hdrfilm", "width": side, "height": side, "rfilter": {"type": "box"}}
    camera = {"type": "perspective", "fov": rng.uniform(22, 30), "to_world": view, "film": film}
    return mi.load_dict(camera | {"sampler": {"type": "multijitter"}})


def draw_lamp(azimuth: float, rng: Generator) -> dict[str, Any]:
    distance, radius = rng.uniform(2.8, 7), log_uniform(rng, 0.03, 0.4)
    emitter = {"type": "area", "radiance": {"type": "rgb", "value": (distance / radius) ** 2}}
    centre = _on_sphere(azimuth, rng.uniform(20, 60), distance)
    return {"type": "sphere", "center": centre, "radius": radius, "emitter": emitter}
