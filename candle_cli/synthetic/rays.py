"""Mitsuba, used only to read meshes and to cast rays. All shading is done in NumPy."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from candle_cli.errors import CandleError

Array = NDArray[Any]
WITHOUT_LLVM = (
    "Mitsuba found no LLVM library, so rays are cast one at a time, which is many times slower; "
    "install LLVM 15 or later (apt install llvm, brew install llvm), or set DRJIT_LIBLLVM_PATH"
)


@cache
def mitsuba() -> Any:
    try:
        import mitsuba
    except ImportError as error:
        raise CandleError('rendering needs Mitsuba: pip install ".[render]"') from error
    mitsuba.set_variant("llvm_ad_rgb", "scalar_rgb")  # The first that works.
    mitsuba.set_log_level(mitsuba.LogLevel.Error)
    return mitsuba


def is_vectorised() -> bool:
    return bool(mitsuba().variant() != "scalar_rgb")


class Hits(NamedTuple):
    distance: Array
    """Infinite where a ray meets nothing."""
    face: Array
    weights: Array
    """N×3: the barycentric weights of the face's corners."""


class RayCaster:
    """Origins and unit directions are N×3, or one vector for all rays."""

    def __init__(self, points: Array, faces: Array) -> None:
        mi = mitsuba()
        mesh = mi.Mesh("scene", len(points), len(faces))
        buffers = mi.traverse(mesh)
        buffers["vertex_positions"] = points.astype(np.float32).ravel()
        buffers["faces"] = faces.astype(np.uint32).ravel()
        buffers.update()
        self._scene = mi.load_dict({"type": "scene", "mesh": mesh})

    def first_hits(self, origins: Array, directions: Array) -> Hits:
        import drjit

        rows = []
        for ray in _rays(origins, directions, np.inf):
            hit = self._scene.ray_intersect_preliminary(ray)
            rows.append((hit.t, hit.prim_index, *hit.prim_uv))
        drjit.eval(rows[0])
        distance, face, u, v = (np.array(column).ravel() for column in zip(*rows, strict=True))
        found = np.isfinite(distance)
        weights = np.where(found, np.stack([1 - u - v, u, v]), 1 / 3).T.astype(np.float32)
        return Hits(distance.astype(np.float32), np.where(found, face, 0), weights)

    def is_clear(self, origins: Array, directions: Array, reach: Array | float) -> Array:
        """Whether each ray travels `reach` and meets nothing."""
        blocked = [self._scene.ray_test(ray) for ray in _rays(origins, directions, reach)]
        return ~np.array(blocked).ravel()


def _rays(origins: Array, directions: Array, reach: Array | float) -> Any:
    """One Mitsuba ray that holds them all or, without LLVM, one for each."""
    mi = mitsuba()
    origins, directions = np.broadcast_arrays(origins, directions)
    reaches = np.broadcast_to(reach, len(origins))
    if is_vectorised():
        o, d, r = (np.array(a.T, np.float32, order="C") for a in (origins, directions, reaches))
        return [mi.Ray3f(mi.Ray3f(mi.Point3f(o), mi.Vector3f(d)), mi.Float(r))]
    rows = zip(origins.tolist(), directions.tolist(), reaches.tolist(), strict=True)
    return (mi.Ray3f(mi.Ray3f(o, d), r) for o, d, r in rows)
