"""Triangle meshes, and reading scanned ones. z is up."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, shrink
from candle_cli.imaging.io import IMAGE_SUFFIXES, read_image
from candle_cli.synthetic.rays import Array, mitsuba

MESH_SUFFIXES = (".ply", ".obj")
MAX_FACES = 1_000_000
_TEXTURE_SIDE = 512


@dataclass(frozen=True)
class Mesh:
    points: Array
    normals: Array
    faces: Array
    parts: Array
    """For each face, the number of the part that takes one paint."""
    uv: Array
    texture: Image | None = None

    @classmethod
    def of(cls, points: Array, faces: Array, parts: Array | int = 0) -> "Mesh":
        """With smooth normals: give a sharp edge its own copies of the points."""
        a, b, c = points[faces.T]
        normals = np.zeros_like(points)
        for axis, values in enumerate(np.cross(b - a, c - a).T):
            normals[:, axis] = np.bincount(faces.ravel(), values.repeat(3), len(points))
        parts = np.broadcast_to(parts, len(faces))
        return cls(points, unit(normals), faces, parts, np.zeros_like(points[:, :2]))

    def turned(self, rotation: Array) -> "Mesh":
        return replace(self, points=self.points @ rotation.T, normals=self.normals @ rotation.T)

    def placed(self, size: float, x: float, y: float, z: float = 0.0) -> "Mesh":
        """Standing at (x, y, z), and scaled so that its longest side is `size`."""
        axes = np.ascontiguousarray(self.points.T)
        low, high = axes.min(1), axes.max(1)
        foot = np.array([*(low + high)[:2] / 2, low[2]])
        return replace(self, points=(self.points - foot) * (size / (high - low).max()) + (x, y, z))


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
