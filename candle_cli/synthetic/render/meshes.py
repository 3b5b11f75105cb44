"""Triangle meshes: reading them, and casting rays at them. z is up.

Only this module uses Mitsuba. All shading is done in NumPy.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, shrink
from candle_cli.imaging.reading import IMAGE_SUFFIXES, read_image

Array = NDArray[Any]
WITHOUT_LLVM = (
    "Mitsuba found no LLVM library, so rays are cast one at a time, which is many times slower; "
    "install LLVM 15 or later (apt install llvm, brew install llvm), or set DRJIT_LIBLLVM_PATH"
)

MESH_SUFFIXES = (".ply", ".obj")
MAX_FACES = 1_000_000
_TEXTURE_SIDE = 512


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
        """Whether each ray travels the distance `reach` without hitting anything."""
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


@dataclass(frozen=True)
class Mesh:
    points: Array
    normals: Array
    faces: Array
    parts: Array
    """For each face, the number of its part. Each part is painted separately."""
    uv: Array
    texture: Image | None = None

    @classmethod
    def of(cls, points: Array, faces: Array, parts: Array | int = 0) -> "Mesh":
        """Build a mesh with smooth normals. For a sharp edge, duplicate its points."""
        a, b, c = points[faces.T]
        normals = np.zeros_like(points)
        for axis, values in enumerate(np.cross(b - a, c - a).T):
            normals[:, axis] = np.bincount(faces.ravel(), values.repeat(3), len(points))
        parts = np.broadcast_to(parts, len(faces))
        return cls(points, unit(normals), faces, parts, np.zeros_like(points[:, :2]))

    def rotated(self, rotation: Array) -> "Mesh":
        return replace(self, points=self.points @ rotation.T, normals=self.normals @ rotation.T)

    def moved(self, offset: Array) -> "Mesh":
        return replace(self, points=self.points + offset)

    def placed(self, size: float, x: float, y: float, z: float = 0.0) -> "Mesh":
        """The mesh standing at (x, y, z), scaled so that its longest side is `size`."""
        axes = np.ascontiguousarray(self.points.T)
        low, high = axes.min(1), axes.max(1)
        foot = np.array([*(low + high)[:2] / 2, low[2]])
        return replace(self, points=(self.points - foot) * (size / (high - low).max()) + (x, y, z))


def joined(meshes: Sequence[Mesh]) -> Mesh:
    """One mesh, with one part and no texture."""
    starts = np.cumsum([0, *(len(mesh.points) for mesh in meshes)])
    faces = [mesh.faces + start for mesh, start in zip(meshes, starts, strict=False)]
    return Mesh.of(np.concatenate([mesh.points for mesh in meshes]), np.concatenate(faces))


def grid_faces(rows: int, columns: int) -> Array:
    """The triangles between points that are numbered row by row."""
    corner = (np.arange(rows - 1)[:, None] * columns + np.arange(columns - 1)).ravel()
    offsets = np.array([0, 1, columns + 1, 0, columns + 1, columns])
    return (corner[:, None] + offsets).reshape(-1, 3)


def unit(vectors: Array) -> Array:
    return vectors / np.sqrt(dot(vectors, vectors) + 1e-30)[..., None]


def dot(a: Array, b: Array) -> Array:
    return np.einsum("...i,...i->...", a, b)


def texture_of(path: Path) -> Path | None:
    """The image of the mesh's own name or, if the mesh has a folder to itself, its only image."""
    files = sorted(path.parent.iterdir())
    images = [file for file in files if file.suffix.lower() in IMAGE_SUFFIXES]
    is_alone = sum(file.suffix.lower() in MESH_SUFFIXES for file in files) == 1
    named = [image for image in images if image.stem == path.stem]
    return next(iter(named or (images if is_alone and len(images) == 1 else [])), None)


def read_mesh(path: Path) -> Mesh:
    kind = path.suffix.lower()[1:]
    try:
        loaded = mitsuba().load_dict({"type": kind, "filename": str(path), "face_normals": True})
    except RuntimeError as error:
        raise CandleError(f"{path} is not a readable {kind.upper()} mesh of triangles") from error
    if loaded.face_count() > MAX_FACES:
        raise CandleError(f"{path} is over the limit of {MAX_FACES:,} triangles; simplify it")
    points = np.array(loaded.vertex_positions_buffer()).reshape(-1, 3)
    faces = np.array(loaded.faces_buffer(), np.int64).reshape(-1, 3)
    is_solid = len(faces) and faces.max() < len(points) and np.isfinite(points).all()
    if not is_solid or not np.ptp(points, axis=0).any():
        raise CandleError(f"{path} holds no surface: its triangles are missing or damaged")
    mesh, texture = Mesh.of(points, faces), texture_of(path)
    if texture is None or not loaded.has_vertex_texcoords():
        return mesh
    uv = np.nan_to_num(np.array(loaded.vertex_texcoords_buffer()).reshape(-1, 2))
    return replace(mesh, uv=uv, texture=shrink(read_image(texture), _TEXTURE_SIDE))
