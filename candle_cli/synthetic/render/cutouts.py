"""Making a mesh from a photo of an object on a white background.

Product photos show far more kinds of object than scans do, with real gloss and real blacks. The
outline is inflated like a cushion, which is enough to give it shading and a shadow.
"""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from scipy import ndimage

from candle_cli.errors import CandleError
from candle_cli.imaging.arrays import Image, convert, shrink
from candle_cli.imaging.reading import read_image
from candle_cli.synthetic.render.meshes import Mesh, grid_faces

_WHITE = 232
_PHOTO_SIDE, _GRID = 384, 64


def silhouette(photo: Image) -> Image | None:
    """The mask of the object in an 8-bit photo, or None if the background is not white."""
    is_white = photo.min(2) >= _WHITE
    border = np.concatenate([is_white[0], is_white[-1], is_white[:, 0], is_white[:, -1]])
    if border.mean() < 0.85:
        return None
    # A small white patch inside the outline is a highlight or a label. A large one is a gap.
    patches, _ = ndimage.label(is_white)
    is_gap = np.bincount(patches.ravel()) > 0.004 * patches.size
    outline = ~(is_white & is_gap[patches])
    # The rim is blurred into the background. If it is most of the object, that is pale or ragged.
    mask = ndimage.binary_erosion(outline, iterations=3)
    return np.asarray(mask) if mask.mean() > max(0.12, 0.82 * outline.mean()) else None


def read_cutout(path: Path, thickness: float) -> Mesh:
    """A closed mesh that lies in the plane z = 0, with the photo's top towards +y.

    With a `thickness` of 1, a disc becomes a ball.
    """
    photo = convert(shrink(read_image(path), _PHOTO_SIDE), np.uint8)
    if (mask := silhouette(photo)) is None:
        raise CandleError(f"{path} shows no object on a white background; remove it from --cutouts")
    inside = np.pad(shrink(mask.astype(np.float32), _GRID) > 0.7, 1)
    depth = np.maximum(cv2.distanceTransform(inside.astype(np.uint8), cv2.DIST_L2, 3) - 1, 0)
    height = np.sqrt(depth * (2 * depth.max() - depth))
    height = cv2.GaussianBlur(height, (0, 0), 1.2) * (depth > 0) * thickness
    rows, columns = np.indices(inside.shape).reshape(2, -1)
    faces = grid_faces(*inside.shape)
    used, faces = np.unique(faces[inside.ravel()[faces].all(1)], return_inverse=True)
    front = np.stack([columns, -rows, height.ravel()], 1)[used]
    uv = ((np.stack([columns, rows], 1) - 0.5) / (np.array(inside.shape[::-1]) - 2))[used]
    faces = faces.reshape(-1, 3)
    mesh = Mesh.of(np.vstack([front, front * (1, 1, -1)]), np.vstack([faces, faces + len(front)]))
    return replace(mesh, uv=np.vstack([uv, uv]), texture=shrink(photo, 192))
