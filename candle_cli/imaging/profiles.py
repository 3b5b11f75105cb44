"""Whether ICC profiles give the same numbers other colours. Pixels are never converted."""

import io
from functools import lru_cache
from itertools import product

import numpy as np
import PIL.Image
from PIL import ImageCms

_PROBES = np.array([list(product((40, 128, 200), repeat=3))], np.uint8)
_TOLERANCE = 3


def _open(profile: bytes | None) -> ImageCms.ImageCmsProfile:
    return ImageCms.ImageCmsProfile(
        io.BytesIO(profile) if profile else ImageCms.createProfile("sRGB")
    )


@lru_cache(64)
def profile_clash(first: bytes | None, second: bytes | None) -> str | None:
    """Such as "Display P3 against sRGB", or None if they agree. No profile means sRGB."""
    if first == second:
        return None
    try:
        profiles = [_open(first), _open(second)]
        moved = ImageCms.profileToProfile(PIL.Image.fromarray(_PROBES), profiles[0], profiles[1])
    except (OSError, ImageCms.PyCMSError):
        return None  # A viewer would ignore a damaged profile too.
    if np.abs(np.array(moved, int) - _PROBES).max() <= _TOLERANCE:
        return None
    titles = (
        (opened.profile.profile_description or "an unnamed profile").strip() if data else "sRGB"
        for opened, data in zip(profiles, (first, second), strict=True)
    )
    return " against ".join(titles)
